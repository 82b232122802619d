"""Puts an export's files in place, over those of an earlier export and nothing else."""

import json
import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.export.manifest import SUFFIX, WEIGHTS_SUFFIX, Manifest, digest
from tilewright.kernels.platform.host import HOSTS, Host
from tilewright.kernels.runtime.arrays import Array
from tilewright.kernels.target import Target, host_target


def check_destination(
    directory: Path, library: str, system: Host, keys: Mapping[str, str], named: Collection[str], weights: bool = False
) -> None:
    """Refuses to touch a file that is not ours, or to take a workload from a function that the user did not name.

    `keys` are the workloads of the new export, by function. The library's own name among `named` stands for them all.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file: the export needs a directory")
    earlier = _earlier_manifest(directory, library)
    for file in (directory / name for name in _file_names(library, system, weights)):
        if os.path.lexists(file) and not (earlier and _is_as_written(file, earlier)):
            raise InputError(
                f"{file} is not from an earlier export, or has changed since: move it, or choose another --name"
            )
    for kernel in _contents(earlier) if earlier and library not in named else ():
        if kernel["name"] not in named and keys.get(kernel["name"]) != kernel["workload_key"]:
            raise InputError(
                f"{directory / library}.h has {kernel['name']} for another workload, {kernel['workload']}: "
                f"pass --name {library} to replace it, or another --name to keep both"
            )


def write_files(
    directory: Path, manifest: Manifest, header: str, object_code: bytes, target: Target, weights: Sequence[Array] = ()
) -> list[Path]:
    """Replaces an earlier export only once the new one is complete. `weights` are the parts of that file, if any."""
    names = _file_names(manifest.library, target.system, bool(weights))
    earlier = _earlier_manifest(directory, manifest.library)
    others = {directory / name for host in HOSTS.values() for name in _file_names(manifest.library, host, True)}
    written = {file for file in others if earlier and _is_as_written(file, earlier)}
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.resolve(), prefix=".export") as staging:
        header_file, object_file, *more, shared_file, manifest_file = files = [Path(staging, name) for name in names]
        for weights_file in more:
            with weights_file.open("wb") as stream:
                stream.writelines(part.data for part in weights)
        header_file.write_text(header)
        object_file.write_bytes(object_code)
        _link(object_file, shared_file, target)
        digests = {file.name: digest(file) for file in files if file.exists()}
        manifest_file.write_text(replace(manifest, files=digests).to_json())
        made = [file.replace(directory / file.name) for file in files if file.exists()]
    for stale in written.difference(made):
        stale.unlink()
    return made


def _file_names(library: str, system: Host, weights: bool) -> list[str]:
    more = [library + WEIGHTS_SUFFIX] if weights else []
    return [f"{library}.h", f"{library}.o", *more, f"lib{library}{system.shared_suffix}", library + SUFFIX]


def _contents(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*manifest["kernels"], *manifest.get("programs", ())]


def _earlier_manifest(directory: Path, library: str) -> dict[str, Any] | None:
    """Read as plain JSON, since an export may be replaced whichever release wrote it."""
    try:
        fields: dict[str, Any] = json.loads((directory / (library + SUFFIX)).read_bytes())
        described = {{"name", "workload", "workload_key"} <= kernel.keys() for kernel in _contents(fields)} == {True}
        return fields if described and fields["library"] == library and "tilewright" in fields["versions"] else None
    except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError):
        return None


def _is_as_written(file: Path, manifest: Mapping[str, Any]) -> bool:
    if not file.is_file():
        return False
    if file.name.endswith(SUFFIX):
        return True
    if "files" in manifest:
        return bool(manifest["files"].get(file.name) == digest(file))
    # Release 0.1 recorded the object's digest alone.
    if file.suffix == ".o":
        return manifest.get("object_sha256") == digest(file)
    mark = "exported by Tilewright" if file.suffix == ".h" else f"\0{manifest['kernels'][0]['name']}.entry\0"
    return mark.encode() in file.read_bytes()


def _link(object_file: Path, shared_file: Path, target: Target) -> None:
    if target.triple == host_target().triple:
        compiler = shlex.split(os.environ.get("CC") or "cc")
    elif cross := target.system.cross_compiler:
        compiler = [cross.format(architecture=target.architecture)]
    else:
        warnings.warn(f"{shared_file.name} is not made: link {object_file.name} on {target.system.title}", stacklevel=4)
        return
    options = [option.format(name=shared_file.name) for option in target.system.link_options]
    try:
        subprocess.run([*compiler, object_file, "-o", shared_file, *options], capture_output=True, check=True)
    except OSError:
        warnings.warn(f"{shared_file.name} is not made, as {compiler[0]} is not installed", stacklevel=4)
    except subprocess.CalledProcessError as error:
        shared_file.unlink(missing_ok=True)
        reason = error.stderr.decode(errors="replace").strip()
        warnings.warn(f"{shared_file.name} is not made, as {compiler[0]} failed: {reason}", stacklevel=4)
