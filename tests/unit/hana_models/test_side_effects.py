"""The effects of importing and calling the package, in a fresh process."""

import json

from helpers import ROOT, run_command


def test_library_changes_no_global_state():
    process = run_command("python", ROOT / "tests" / "programs" / "side_effects.py")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == []


def test_help_does_not_import_torch():
    program = (
        "import sys, hana_models.cli\n"
        "try: hana_models.cli.main(['encode', '--help'])\n"
        "finally: print('torch' in sys.modules)"
    )
    output = run_command("python", "-c", program).stdout
    assert "--estimate" in output and output.endswith("False\n")
