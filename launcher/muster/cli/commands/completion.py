"""`muster completion`. Each shell's script hands the typed words back to us, so the logic is in one place."""

import re
from collections.abc import Callable, Collection

from muster.cli import profile
from muster.cli.parser import HelpAsked, Parser
from muster.records import store as records
from muster.words import printable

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


def main(argv: list[str], commands: Collection[str], entry_point: Callable[[str], Callable[[list[str]], int]]) -> int:
    if argv[:1] == ["--"] and argv[1:]:
        *before, word = argv[1:]
        if before and before[0] in commands:
            found = _candidates(_parser_of(entry_point(before[0])), before, word)
        else:
            found = [] if before else list(commands)
        print(*(each for each in found if each.startswith(word)), sep="\n", end="")
        return 0
    parser = Parser("completion", "Print a script that completes muster's words.", 'eval "$(muster completion bash)"')
    parser.add_argument("shell", choices=_SCRIPTS)
    print(_SCRIPTS[parser.parse_args(argv).shell])
    return 0


def _candidates(parser: Parser, before: list[str], word: str) -> list[str]:
    if before == ["accelerate"]:
        return ["launch"]
    groups, script = parser.group([*before[2 if before[0] == "accelerate" else 1 :], word])
    if groups and not script and len(groups[-1]) == 2 and (action := parser.action(groups[-1][0])):
        return list(profile.by_name()) if groups[-1][0] == "--profile" else getattr(action.type, "choices", [])
    if "[ARGUMENTS...]" in (parser.usage or "") and script[1:]:  # what follows the script is its own
        return []
    if word.startswith("-"):
        return re.findall(r"--[\w-]+", " ".join(re.findall(r"(?m)^  (-\S+(?: \S+)*)", parser.format_help())))
    if "JOB" in parser.format_usage():
        latest = records.all_records()[-20:]
        return list(
            dict.fromkeys(
                name for record in latest for name in (record.job["name"], record.id) if name == printable(name)
            )
        )
    return list(_SCRIPTS) if before[0] == "completion" else []


def _parser_of(command: Callable[[list[str]], int]) -> Parser:
    try:
        command(["--help"])
    except HelpAsked as asked:
        return asked.parser
    raise AssertionError("every command has --help")
