import pytest

from preflight.cli.main import main
from preflight.paths import SLURM

FILES = sorted(SLURM.iterdir())


def test_the_list_says_what_each_file_is_for(capsys):
    assert main(["template"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[: len(FILES)])
    assert list(rows) == [path.name for path in FILES]
    assert rows["self-heal.sbatch"] == "A gate that requeues the job without its bad nodes"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_file_is_printed_unchanged_by_either_name(path, capsys):
    for name in (path.name, path.stem):
        assert main(["template", name]) == 0
        assert capsys.readouterr().out == path.read_text()


@pytest.mark.parametrize("name", ["nope", "../README.md", ""])
def test_an_unknown_name_gets_the_choices(name, capsys):
    assert main(["template", name]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert "self-heal" in output.err
