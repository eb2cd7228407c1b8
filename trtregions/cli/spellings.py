"""Translates trtexec's spellings of the flags that we share, so its command lines carry over."""

import shlex

import click

_SAME = {
    "--minShapes": "--min-shapes",
    "--optShapes": "--opt-shapes",
    "--maxShapes": "--max-shapes",
    "--stronglyTyped": "--strongly-typed",
    "--timingCacheFile": "--timing-cache",
    "--builderOptimizationLevel": "--optimization-level",
    "--staticPlugins": "--plugin",
    "--plugins": "--plugin",
    "--dynamicPlugins": "--dynamic-plugin",
    "--exportLayerInfo": "--save-layer-info",
}
_FILES = ("--onnx", "--loadEngine")
_FOR_TRTEXEC = ("--useDLACore", "--allowGPUFallback")


def in_our_spelling(command: click.Command, words: list[str]) -> list[str]:
    """Return a command's arguments with trtexec's flags replaced by ours."""
    options = [param for param in command.params if isinstance(param, click.Option)]
    known = {flag for option in options for flag in option.opts}
    takes_value = {flag for option in options if not option.is_flag for flag in option.opts}
    result: list[str] = []
    is_value = False
    for index, word in enumerate(words):
        flag, equals, value = word.partition("=")
        if word == "--" and not is_value:
            return result + words[index:]
        if is_value:
            result.append(word)
        elif flag in _FILES:
            result += [value] if equals else []
        elif flag in _FOR_TRTEXEC and "--trtexec-args" in known:
            result.append(f"--trtexec-args={shlex.quote(word)}")
        else:
            result.append(_SAME[flag] + equals + value if _SAME.get(flag) in known else word)
        is_value = not is_value and _SAME.get(word, word) in takes_value
    return result
