import subprocess
import sys

from tests.helpers import ROOT


def test_a_users_program_type_checks_and_its_mistakes_are_seen():
    # optax has no py.typed marker. An editor reads its annotations anyway, and this flag makes mypy do so.
    options = ["--config-file=", "--follow-untyped-imports", "--follow-imports=silent", "--warn-unused-ignores"]
    command = [sys.executable, "-m", "mypy", *options, "--cache-dir=.mypy_cache/user", "tests/typed/program.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
