"""`muster completion`. Each shell's script hands the typed words back to us, so the logic is in one place."""

import importlib
import re

from muster.cli import COMMANDS, profile
from muster.cli.parser import HelpAsked, Parser
from muster.front import records

# With no answer from us, each falls back on file names.
_SCRIPTS = {
    "bash": """\
_muster() { mapfile -t COMPREPLY < <(muster completion -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null); }
complete -o default -F _muster muster""",
    "zsh": """\
_muster() {
  local found=(${(f)"$(muster completion -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (($#found)); then compadd -a found; else _files; fi
}
(($+functions[compdef])) || { autoload -U compinit && compinit -i }
compdef _muster muster""",
    "fish": """\
function __muster_complete
  set -l word (commandline -ct)
  muster completion -- (commandline -opc)[2..-1] "$word" 2>/dev/null | string match -r '.+'
  or __fish_complete_path "$word"
end
complete -c muster -f -a '(__muster_complete)'""",
}


def main(argv: list[str]) -> int:
    if argv[:1] == ["--"] and argv[1:]:
        print(*(each for each in _candidates(argv[1:-1], argv[-1]) if each.startswith(argv[-1])), sep="\n", end="")
        return 0
    parser = Parser("completion", "Print a script that completes muster's words.", 'eval "$(muster completion bash)"')
    parser.add_argument("shell", choices=_SCRIPTS)
    print(_SCRIPTS[parser.parse_args(argv).shell])
    return 0


def _candidates(before: list[str], word: str) -> list[str]:
    if not before or before[0] not in COMMANDS:
        return [] if before else list(COMMANDS)
    parser = _parser_of(command := before[0])
    groups, script = parser.group([*before[1:], word])
    if groups and not script and len(groups[-1]) == 2 and (action := parser.action(groups[-1][0])):
        return list(profile.by_name()) if groups[-1][0] == "--profile" else getattr(action.type, "choices", [])
    if "SCRIPT" in (parser.usage or "") and script[1:]:  # what follows the script is its own
        return []
    if word.startswith("-"):
        return re.findall(r"--[\w-]+", " ".join(re.findall(r"(?m)^  (-\S+(?: \S+)*)", parser.format_help())))
    if "JOB" in parser.format_usage():
        latest = records.all_records()[-20:]
        return list(dict.fromkeys(name for record in latest for name in (record.job["name"], record.id)))
    return list(_SCRIPTS) if command == "completion" else []


def _parser_of(command: str) -> Parser:
    try:
        importlib.import_module(f"muster.cli.{command}").main(["--help"])
    except HelpAsked as asked:
        return asked.parser
    raise AssertionError(f"muster {command} has no --help")
