"""Makes names that are safe as C symbols, file names and Python identifiers, whatever the user typed."""

import ctypes
import hashlib
import keyword
import re
import sys
from collections.abc import Iterable

from cutgen.core.errors import Refused, quoted

_NAME = re.compile(r"[A-Za-z](_?[A-Za-z0-9]){0,47}")

# A library, header, package or operator namespace with one of these names would hide one that its users need.
_SYSTEM_NAMES = {
    *("c", "m", "dl", "rt", "pthread", "gcc", "gcc_s", "cuda", "cudart", "cublas", "cutgen", "cutlass", "static"),
    *("stddef", "stdint", "stdio", "stdlib", "stdarg", "dlfcn", "unistd", "features", "limits", "endian", "sched"),
    *("torch", "aten", "prim", "prims", "c10", "c10d", "inductor", "quantized", "numpy", "transformers", "triton"),
    *sys.stdlib_module_names,
    *keyword.kwlist,
}
# Keywords, CMake's own targets, and what CUDA or launch.cpp declares in the global namespace.
_NOT_FUNCTIONS = {
    *("alignas", "alignof", "asm", "auto", "bitand", "bitor", "bool", "case", "catch", "char", "compl", "concept"),
    *("const", "constexpr", "decltype", "default", "delete", "do", "double", "enum", "explicit", "export", "extern"),
    *("false", "float", "friend", "goto", "inline", "int", "long", "mutable", "namespace", "new", "noexcept"),
    *("nullptr", "private", "protected", "public", "register", "requires", "restrict", "short", "signed", "sizeof"),
    *("switch", "template", "this", "throw", "true", "typedef", "typeid", "typename", "union", "unsigned", "using"),
    *("virtual", "void", "volatile", "xor", "linux", "unix", "std", "main", "library", "half", "norm", "min", "max"),
    *("all", "clean", "depend", "help", "install", "package", "preinstall", "test"),
}
# What the header and the package define themselves.
_OWN = {"init", "last_error", "status", "stream", "input", "output", "ok", "refused", "failed", "needs_workspace"}
_OWN |= {"no_driver", "wrong_chip", "h_included", "name", "patch", "patching", "runtime", "schema", "modules"}
_OWN |= {"probes", "summary", *keyword.kwlist}
_OF_A_STEP = {"step", "weight", "weights", "head", "decoder"}
_SUFFIXES = ("", "_args", "_packed", "_workspace_size", "_workspace_size_up_to")


def _identifier(text: str, prefix: str) -> str:
    name = "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:36].rstrip("_")
    return name if name[:1].isalpha() else f"{prefix}_{name}".rstrip("_")


def library_name_from(text: str) -> str:
    name = _identifier(text, "kernels")
    return f"{name}_kernels" if name in _SYSTEM_NAMES else name


def _is_taken(name: str) -> bool:
    """Returns whether C, C++, CMake or a standalone project's own files have a use for a bare name."""
    return name.lower() in _SYSTEM_NAMES | _NOT_FUNCTIONS or hasattr(ctypes.CDLL("libm.so.6"), name)  # and so libc


def function_name_from(kernel: str) -> str:
    """Returns the name of a standalone kernel's launch function: the kernel's own, wherever C allows it."""
    name = re.sub(r"[_.-]+", "_", kernel).strip("_")
    name = name if name[:1].isalpha() else f"kernel_{name}".rstrip("_")
    if not _NAME.fullmatch(name):  # too long
        name = f"{name[:41].rstrip('_')}_{hashlib.sha256(kernel.encode()).hexdigest()[:6]}"
    return f"{name}_kernel" if _is_taken(name) else name


def check_library_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Refused(
            f"a library cannot be named {quoted(name)}: the name starts its C symbols. Use up to 48 letters and "
            f"digits, which single underscores may join, such as {library_name_from(name)}."
        )
    if name in _SYSTEM_NAMES or name.lower() in _SYSTEM_NAMES:
        raise Refused(f"a library named {name} would clash with C, CUDA or Python. Try {library_name_from(name)}.")


def operation_names(titles: Iterable[str], has_step: bool = False) -> list[str]:
    """Returns an identifier for each layer's title, such that no two symbols made from them are alike."""
    taken, names = _OWN | (_OF_A_STEP if has_step else set()), []
    for title in titles:
        name = stem = _identifier(title, "layer")
        count = 1
        while not taken.isdisjoint(name + suffix for suffix in _SUFFIXES):
            count += 1
            name = f"{stem}_{count}"
        taken.update(name + suffix for suffix in _SUFFIXES)
        names.append(name)
    return names
