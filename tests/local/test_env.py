import json
import shutil
import subprocess

import pytest
from jit_support import Site, bare_venv, cudnn, toolkit

from muster.extensions.cuda import Cuda
from muster.system import files

PROGRAM = "#include <cudnn.h>\nint main() { return CUDNN_MAJOR == 9 && cudnnGetVersion() == 9 ? 0 : 1; }\n"


@pytest.fixture
def site(tmp_path):
    """The toolkit has a cudnn.h without its siblings, and a whole cuDNN lies in site-packages."""
    site = Site(tmp_path)
    site.python, site.packages = bare_venv(tmp_path / "venv", torch_cuda="12.8")
    site.wheel = cudnn(site.packages / "nvidia/cudnn")
    site.toolkit = toolkit(tmp_path / "cuda", stray_cudnn=True)
    for target in ("x86_64-linux", "sbsa-linux"):  # a real toolkit shows its headers in both places
        (site.toolkit / "targets" / target).mkdir(parents=True)
        (site.toolkit / "targets" / target / "include").symlink_to(site.toolkit / "include")
    site.env["CUDA_HOME"] = str(site.toolkit)
    site.write("use.cpp", PROGRAM)
    yield site
    site.close()


def variables(site, **given):
    return json.loads(
        site.run("env", "--python", site.python, "--json", env={name: str(value) for name, value in given.items()}).out
    )


@pytest.mark.parametrize(
    "includes",
    [
        "-I$CUDA_HOME/include",  # a Makefile
        "-I$CUDA_HOME/include -I$CUDNN_PATH/include",  # torch's setup.py builds
        "-isystem $CUDA_HOME/include -isystem $CUDNN_PATH/include",  # torch's JIT builds
        "-isystem cuda/include -isystem $CUDNN_PATH/include",  # CMake, which finds the toolkit by itself
    ],
)
def test_a_stray_cudnn_header_in_the_toolkit_no_longer_stops_a_build(site, includes):
    build = ["sh", "-c", f"c++ {includes} use.cpp -lcudnn -o use && ./use"]
    plain = subprocess.run(build, cwd=site.folder, env=site.env, capture_output=True, text=True)
    assert "cudnn_version.h: No such file" in plain.stderr

    cured = site.run("env", "--python", site.python, "--", *build)
    assert f"the cuDNN in {site.toolkit} lacks cudnn_version.h; using {site.wheel}" in cured.err


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_against_the_wheels_cudnn_and_its_own_runtime_headers(site):
    del site.env["CUDA_HOME"]
    runtime = site.packages / "nvidia/cuda_runtime/include"
    runtime.mkdir(parents=True)
    (runtime / "cuda_runtime.h").write_text("#error the header of another CUDA release\n")
    site.write("use.cu", "#include <cuda_runtime.h>\n" + PROGRAM)
    build = "$CUDA_HOME/bin/nvcc use.cu -lcudnn -o use && ./use"
    site.run(
        "env",
        "--python",
        site.python,
        "--",
        "sh",
        "-c",
        build,
        env={"PATH": f"{site.env['PATH']}:{shutil.which('nvcc')[:-5]}"},
    )


def test_the_printed_lines_give_a_shell_the_same_environment(site):
    odd = "/it's a $folder"
    lines = site.run("env", "--python", site.python, env={"LIBRARY_PATH": odd}).out
    shell = subprocess.run(["sh", "-c", f"{lines}/usr/bin/env"], env={}, capture_output=True, text=True)
    seen = dict(line.split("=", 1) for line in shell.stdout.splitlines())
    assert variables(site, LIBRARY_PATH=odd).items() <= seen.items()
    assert seen["LIBRARY_PATH"].startswith(f"{odd}:")


def test_the_environment_stays_whole_when_muster_runs_inside_it(site):
    again = ["muster", "env", "--python", site.python]
    job = site.run(*again[1:], "--", *again, "--", "sh", "-c", "c++ -I$CUDA_HOME/include use.cpp -lcudnn")
    assert job.err.count("lacks") == 1


def test_ranks_get_the_environment_that_muster_env_prints(site):
    site.write("show.py", "import json, os; print(json.dumps(dict(os.environ)))")
    rank = json.loads(site.run("run", "--python", site.python, "show.py").out)
    printed = variables(site)
    assert printed.items() <= rank.items()
    assert rank["CUDNN_PATH"] == str(site.wheel)


def test_the_users_own_cudnn_wins_only_if_it_is_whole(site):
    whole, headers_only = cudnn(site.folder / "whole", 8), cudnn(site.folder / "headers", 8, library=False)
    assert variables(site, CUDNN_PATH=whole)["CUDNN_PATH"] == str(whole)
    chosen = variables(site, CUDNN_HOME=headers_only)
    assert chosen["CUDNN_PATH"] == chosen["CUDNN_HOME"] == str(site.wheel)


def test_the_toolkit_that_matches_torch_is_preferred_to_the_first_on_the_path(site):
    other, matching = toolkit(site.folder / "cuda-11", 11080), toolkit(site.packages / "nvidia/cu12", 12040)
    cuda = Cuda(str(site.python), {"PATH": f"{other}/bin"})
    assert cuda.toolkit in (str(matching), *map(str, files.listing("/usr/local")))
    assert "V12" in subprocess.check_output([f"{cuda.toolkit}/bin/nvcc", "--version"], text=True)


def test_condas_toolkit_and_cudnn_are_found_and_its_libraries_do_not_shadow_the_systems(site):
    shutil.rmtree(site.wheel)
    del site.env["CUDA_HOME"]
    conda = cudnn(site.folder / "conda")
    (conda / "conda-meta").mkdir()
    (conda / "targets").mkdir()
    for target in ("x86_64-linux", "sbsa-linux"):
        toolkit(conda / "targets" / target)
    shutil.copytree(conda / "targets/x86_64-linux/bin", conda / "bin")
    chosen = variables(site, CONDA_PREFIX=conda, PATH=f"{conda}/bin")
    assert chosen["CUDA_HOME"] == chosen["CUDNN_PATH"] == str(conda)
    assert f"{conda}/targets/" in chosen["CPLUS_INCLUDE_PATH"]
    assert "LD_LIBRARY_PATH" not in chosen


def test_a_commands_exit_code_is_passed_on_and_a_missing_one_is_named(site):
    site.run("env", "--", "sh", "-c", "exit 7", code=7)
    assert "cannot run 'nowhere'" in site.run("env", "--", "nowhere", code=127).err
    assert "no interpreter" in site.run("env", "--python", "/nowhere", code=2).err
