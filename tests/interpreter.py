"""Runs Triton kernels on the CPU, without three costs that more than double its interpreter's time."""

import contextlib
import os


def enable():
    os.environ["TRITON_INTERPRET"] = "1"
    with contextlib.suppress(ImportError, AttributeError):  # Another version of Triton is only slower.
        from triton.runtime import interpreter

        # Overflow checks are computed for every integer operation, but asserted only in debug mode.
        object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
        convert, converted = interpreter._get_np_dtype, {}  # It builds its table anew at each call.

        def convert_once(dtype):
            if dtype.name not in converted:
                converted[dtype.name] = convert(dtype)
            return converted[dtype.name]

        interpreter._get_np_dtype = convert_once
        patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

        def patch_once_a_launch(function):
            if function.__module__ not in patched:
                patched.add(function.__module__)
                scope = patch(function)
                # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
                scope.set_attr(interpreter.tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
                return scope

        interpreter._patch_lang = patch_once_a_launch
        interpreter.GridExecutor.__call__ = lambda *arguments, **keys: patched.clear() or launch(*arguments, **keys)
