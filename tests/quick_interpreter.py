"""Takes work that has no effect out of Triton's interpreter. Every kernel gives the same bits as before."""

from dataclasses import replace

from triton.runtime import interpreter


def skip_unread_overflow_checks():
    """Each 32-bit sum is repeated in 64 bits, for an assertion that is dropped unless `debug` is set."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_the_language_once_a_launch():
    """Each call of a helper inspects and replaces all of triton.language, though the launch has done so."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        """What Triton patches depends only on what the function's module imports."""
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def install():
    skip_unread_overflow_checks()
    patch_the_language_once_a_launch()
