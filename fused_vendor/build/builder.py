"""Builds the libraries that are missing: in parallel, once across processes, and published atomically."""

import contextlib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from fused_vendor.build import cache, toolchain
from fused_vendor.build.compiler import Compiler
from fused_vendor.build.elf import is_whole
from fused_vendor.build.recipe import Recipe
from fused_vendor.build.spec import BuildError, BuildSpec

ERROR_LINES_SHOWN = 8


def ensure(specs: Iterable[BuildSpec]) -> list[Path]:
    """The library of each spec, built if it is missing or damaged. Its log lies beside it, ending in .log.

    If some cannot be built, the others still are, and then a BuildError names the failures.
    """
    specs = list(specs)
    paths: dict[BuildSpec, Path] = {}
    missing: list[tuple[Recipe, Path]] = []
    errors: list[BuildError] = []
    for spec in dict.fromkeys(specs):
        try:
            recipe = Recipe.of(spec)
            with _naming_damage(cache.prebuilt_path(recipe)):
                paths[spec] = cache.library_path(recipe)
                if not is_whole(paths[spec]):
                    with _naming_damage(paths[spec]):
                        _check_tools(recipe)
                    missing.append((recipe, paths[spec]))
        except BuildError as error:
            errors.append(error)
    if missing:
        errors += _build_all(missing)
    if errors:
        raise BuildError(errors[0].reason, "\n".join(dict.fromkeys(map(str, errors))))
    return [paths[spec] for spec in specs]


@contextlib.contextmanager
def _naming_damage(library: Path) -> Iterator[None]:
    """Says why a library that seems to be there had to be built."""
    try:
        yield
    except BuildError as error:
        if not os.path.exists(library):
            raise
        raise BuildError(error.reason, f"{library} is damaged, and cannot be rebuilt. {error}") from error


def _check_tools(recipe: Recipe) -> None:
    if obstacle := toolchain.missing_tool(recipe.spec.needs):
        raise obstacle.with_traceback(None)
    toolchain.check_toolkit_can_build(recipe.files.values())


def _build_all(missing: list[tuple[Recipe, Path]]) -> list[BuildError]:
    from tqdm import tqdm

    from fused_vendor.build.jobs import job_count

    compiler = Compiler()

    def build(recipe: Recipe, library: Path) -> BuildError | None:
        try:
            with _naming_damage(cache.prebuilt_path(recipe)), _naming_damage(library):
                _build_once(recipe, library, compiler)
        except BuildError as error:
            return error
        return None

    slowest_first = sorted(missing, key=lambda job: "cutlass" not in job[0].spec.needs)
    others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    title = f"fused_vendor: compiling {slowest_first[0][0].spec.name}{others}"
    line = tqdm(None, title, len(missing), bar_format="{desc}: {n}/{total} [{elapsed}]")
    with ThreadPoolExecutor(job_count([recipe.spec for recipe, _ in missing])) as pool, line:
        try:
            futures = [pool.submit(build, *job) for job in slowest_first]
            pending = set(futures)
            while pending:
                # Only a terminal gets a ticking clock: in a log, each refresh would be more text.
                done, pending = wait(pending, 1 if os.isatty(2) else None, "FIRST_COMPLETED")
                line.n += len(done)
                line.refresh()
        finally:
            compiler.close()
    return [error for future in futures if (error := future.result())]


def _build_once(recipe: Recipe, library: Path, compiler: Compiler) -> None:
    from filelock import FileLock, Timeout

    workshop = library.parent / "building"
    while not compiler.is_closed and not is_whole(library):
        try:
            workshop.mkdir(parents=True, exist_ok=True)
            # The operating system frees this lock when its holder dies, so a killed build blocks nobody.
            with FileLock(workshop / f"{library.stem}.lock", timeout=0.5):
                if not is_whole(library):
                    _compile_and_publish(recipe, library, compiler, workshop)
                return
        except Timeout:
            continue
        except OSError as error:
            raise _cache_error(str(error)) from error


def _compile_and_publish(recipe: Recipe, library: Path, compiler: Compiler, workshop: Path) -> None:
    prefix = f"{library.stem}.tmp"
    for abandoned in workshop.glob(f"{glob.escape(prefix)}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=workshop, ignore_cleanup_errors=True) as folder:
        log = Path(folder, "build.log")
        built = compiler.compile(recipe, Path(folder), log)
        if built is None and shutil.disk_usage(folder).free < 2**20:
            raise _cache_error("no space left on device")
        log = log.replace(library.with_suffix(".log"))
        if built is None:
            raise _compile_error(recipe.spec, log)
        with built.open("rb") as stream:
            os.fsync(stream.fileno())
        built.replace(library)


def _cache_error(cause: str) -> BuildError:
    found = f"Cannot write to the cache in {cache.cache_dir()} ({cause})"
    advice = "Set FUSED_VENDOR_CACHE_DIR to a writable folder with free space."
    return BuildError("cache_not_writable", f"{found}. {advice}")


def _compile_error(spec: BuildSpec, log: Path) -> BuildError:
    lines = log.read_text(errors="replace").splitlines()
    telling = [line for line in lines if re.search(r"\b(error|fatal|undefined|Killed|No space)\b", line)]
    shown = telling[:ERROR_LINES_SHOWN] or lines[-ERROR_LINES_SHOWN:]
    excerpt = "".join(f"\n  {line[:400]}" for line in shown)
    return BuildError("build_failed", f"{spec.name} failed to build; the full log is {log}{excerpt}")
