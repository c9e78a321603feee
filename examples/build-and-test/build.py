"""Compiles the sources, and packs them into one program."""

import compileall
import os
import zipapp

if not compileall.compile_dir("src", quiet=1):
    raise SystemExit(1)
os.mkdir("dist")
zipapp.create_archive(
    "src",
    "dist/numerals.pyz",
    interpreter="/usr/bin/env python3",
    main="numerals.command:main",
    filter=lambda path: "__pycache__" not in path.parts,
)
print("built dist/numerals.pyz")
