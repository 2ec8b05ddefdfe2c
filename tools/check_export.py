"""Fail unless fastlm/ is exactly what nbs/ exports. The export is made in a copy, so nothing here changes."""

import filecmp
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

root = Path(__file__).parents[1]
with tempfile.TemporaryDirectory() as scratch:
    fresh = Path(scratch, "fastlm")
    fresh.mkdir()
    for name in ("__init__.py", "__main__.py", "py.typed"):  # the files that no notebook makes
        shutil.copy(root / "fastlm" / name, fresh)
    shutil.copy(root / "pyproject.toml", scratch)
    shutil.copytree(root / "nbs", Path(scratch, "nbs"))
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=scratch, check=True)
    names = {str(path.relative_to(folder)) for folder in (fresh, root / "fastlm") for path in folder.rglob("*.py")}
    _, different, missing = filecmp.cmpfiles(fresh, root / "fastlm", sorted(names), shallow=False)
if different or missing:
    sys.exit(f"fastlm/ is not what nbs/ exports: {', '.join(different + missing)}. Run `make export`.")
print(f"fastlm/ matches nbs/ ({len(names)} files)")
