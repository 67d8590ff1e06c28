"""A made-up installed package, for entry points."""

import sys
from contextlib import contextmanager


@contextmanager
def installed(folder, modules, entry_points):
    """`my_package` with these modules' sources, and the text of its entry_points.txt."""
    package, info = folder / "site" / "my_package", folder / "site" / "my_package-1.0.dist-info"
    package.mkdir(parents=True)
    info.mkdir()
    for name, source in {"__init__": "", **modules}.items():
        (package / f"{name}.py").write_text(source, encoding="utf-8")
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)
    sys.path.append(str(package.parent))
    try:
        yield
    finally:
        sys.path.remove(str(package.parent))
        for name in [name for name in sys.modules if name.partition(".")[0] == "my_package"]:
            del sys.modules[name]
