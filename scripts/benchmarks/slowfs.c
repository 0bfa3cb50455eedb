// A folder as a network file system would serve it: every request that reaches the server takes DELAY
// microseconds, and is counted. Like an NFS client, the kernel caches names, attributes and pages.
//
//   cc -O2 slowfs.c -o slowfs $(pkg-config --cflags --libs fuse3)      (Debian: fuse3, libfuse3-dev)
//   slowfs FOLDER DELAY COUNTS_FILE MOUNTPOINT
//
// MOUNTPOINT may be FOLDER itself. The counts are written at unmount. Mount anew for a node with cold caches.
// With SLOWFS_TRACE=FILE, each request is listed there: the thread that asked, the kind, and the path.
#define FUSE_USE_VERSION 31
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { STAT, OPEN, LIST, READ, CHANGE, KINDS };
static atomic_long counts[KINDS], bytes;
static int root, delay;
static FILE *report, *trace;

static void request(int kind, const char *path) {
  static const char *names[] = {"stat", "open", "list", "read", "change"};
  if (trace) fprintf(trace, "%d %s %s\n", fuse_get_context()->pid, names[kind], path);
  counts[kind]++, usleep(delay);
}
static const char *in(const char *path) { return path[1] ? path + 1 : "."; }
static int result(long code) { return code < 0 ? -errno : code; }

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
  config->entry_timeout = config->attr_timeout = config->negative_timeout = 30;
  config->kernel_cache = config->use_ino = 1;
  return NULL;
}
static void end(void *_) {
  fprintf(report, "requests %ld stat %ld open %ld list %ld read %ld change %ld MiB %ld\n",
          counts[STAT] + counts[OPEN] + counts[LIST] + counts[READ] + counts[CHANGE], counts[STAT], counts[OPEN],
          counts[LIST], counts[READ], counts[CHANGE], bytes >> 20);
  if (trace) fclose(trace);
  fclose(report);
}
static int on_stat(const char *path, struct stat *status, struct fuse_file_info *_) {
  request(STAT, path);
  return result(fstatat(root, in(path), status, AT_SYMLINK_NOFOLLOW));
}
static int on_readlink(const char *path, char *target, size_t size) {
  request(STAT, path);
  ssize_t length = readlinkat(root, in(path), target, size - 1);
  return length < 0 ? -errno : (target[length] = 0);
}
static int on_list(const char *path, void *list, fuse_fill_dir_t add, off_t at, struct fuse_file_info *_,
                   enum fuse_readdir_flags flags) {
  request(LIST, path);
  DIR *folder = fdopendir(openat(root, in(path), O_DIRECTORY));
  if (!folder) return -errno;
  for (struct dirent *entry; (entry = readdir(folder));)
    add(list, entry->d_name, &(struct stat){.st_ino = entry->d_ino, .st_mode = entry->d_type << 12}, 0, 0);
  return closedir(folder);
}
static int on_create(const char *path, mode_t mode, struct fuse_file_info *file) {
  request(OPEN, path);
  int fd = openat(root, in(path), file->flags, mode);
  return fd < 0 ? -errno : (file->fh = fd, 0);
}
static int on_open(const char *path, struct fuse_file_info *file) { return on_create(path, 0, file); }
static int on_read(const char *path, char *data, size_t size, off_t at, struct fuse_file_info *file) {
  request(READ, path);
  int got = result(pread(file->fh, data, size, at));
  return bytes += got > 0 ? got : 0, got;
}
static int on_write(const char *path, const char *data, size_t size, off_t at, struct fuse_file_info *file) {
  return request(CHANGE, path), result(pwrite(file->fh, data, size, at));
}
static int on_close(const char *_, struct fuse_file_info *file) { return close(file->fh); }
static int on_mkdir(const char *p, mode_t m) { return request(CHANGE, p), result(mkdirat(root, in(p), m)); }
static int on_unlink(const char *p) { return request(CHANGE, p), result(unlinkat(root, in(p), 0)); }
static int on_rmdir(const char *p) { return request(CHANGE, p), result(unlinkat(root, in(p), AT_REMOVEDIR)); }
static int on_symlink(const char *to, const char *p) {
  return request(CHANGE, p), result(symlinkat(to, root, in(p)));
}
static int on_link(const char *a, const char *b) {
  return request(CHANGE, b), result(linkat(root, in(a), root, in(b), 0));
}
static int on_rename(const char *a, const char *b, unsigned flags) {
  return request(CHANGE, b), result(renameat2(root, in(a), root, in(b), flags));
}
static int on_chmod(const char *p, mode_t m, struct fuse_file_info *_) {
  return request(CHANGE, p), result(fchmodat(root, in(p), m, 0));
}
static int on_times(const char *p, const struct timespec times[2], struct fuse_file_info *_) {
  return request(CHANGE, p), result(utimensat(root, in(p), times, AT_SYMLINK_NOFOLLOW));
}
static int on_truncate(const char *p, off_t size, struct fuse_file_info *_) {
  request(CHANGE, p);
  int fd = openat(root, in(p), O_WRONLY), code = fd < 0 ? -errno : result(ftruncate(fd, size));
  return close(fd), code;
}
static int on_statfs(const char *_, struct statvfs *status) { return result(fstatvfs(root, status)); }

int main(int count, char **words) {
  if (count != 5) return fputs("usage: slowfs FOLDER DELAY COUNTS_FILE MOUNTPOINT\n", stderr), 2;
  root = open(words[1], O_DIRECTORY), delay = atoi(words[2]), report = fopen(words[3], "w");
  if (root < 0 || !report) return perror("slowfs"), 1;
  if (getenv("SLOWFS_TRACE")) trace = fopen(getenv("SLOWFS_TRACE"), "w");
  umask(0);
  char *options[] = {words[0], words[4], "-o", "subtype=nfs,allow_other,default_permissions,max_threads=64"};
  struct fuse_operations operations = {
      .init = start, .destroy = end, .getattr = on_stat, .readlink = on_readlink, .readdir = on_list,
      .open = on_open, .create = on_create, .read = on_read, .write = on_write, .release = on_close,
      .mkdir = on_mkdir, .unlink = on_unlink, .rmdir = on_rmdir, .symlink = on_symlink, .link = on_link,
      .rename = on_rename, .chmod = on_chmod, .utimens = on_times, .truncate = on_truncate, .statfs = on_statfs};
  return fuse_main(4, options, &operations, NULL);
}
