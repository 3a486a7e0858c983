"""C identifiers for Python names."""

import keyword
import re
from collections import Counter

# Keywords, types, macros and built-in functions of either language that are also plausible Python names.
_RESERVED = re.compile(
    r"""(u?(char|short|int|long)|float|double|half|bool|quad|longlong|ulonglong)\d*(x\d+)?
    |asm|auto|case|catch|const|constant|const_cast|constexpr|consteval|constinit|concept|decltype|default
    |delete|do|enum|explicit|export|extern|false|friend|generic|global|goto|inline|kernel|local|long|mutable
    |namespace|new|noexcept|nullptr|operator|pipe|private|protected|public|register|requires|restrict|signed
    |sizeof|static|struct|switch|template|this|throw|true|typedef|typeid|typename|typeof|union|unsigned|using
    |virtual|void|volatile|complex|imaginary|uniform|alignas|alignof|bitand|bitor|compl|xor|\w+_(eq|cast|t)
    |static_assert|thread_local|co_(await|return|yield)|(read|write)_(only|write)|vec_step|linux|unix|main
    |barrier|(exp(2|m1)?|log(2|10|1p)?|r?sqrt|cbrt|a?(sin|cos|tan)h?|atan2|hypot|erfc?|floor|ceil|trunc|rint)f?
    |(fabs|fmod|fma|pow|copysign|nextafter)f?
    |(as|convert|get|cl|ruda|unaligned)_\w+|v(load|store)\w*|(thread|block)Idx|(block|grid)Dim|warpSize
    |atom(ic)?_\w+|atomic[A-Z]\w*|(intel_)?sub_group_shuffle_xor|shuffle2|arguments|[A-Z]\w*""",
    re.VERBOSE,
)


class Names:
    """Hands out identifiers that are valid, distinct and close to the Python names."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def fresh(self, hint: str | None) -> str:
        stem = re.sub(r"[\W_]+", "_", hint or "t", flags=re.ASCII).strip("_")
        if not stem[:1].isalpha() or _RESERVED.fullmatch(stem) or keyword.iskeyword(stem):
            stem = f"my_{stem}_"
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem.rstrip('_')}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def entry_point(kernel_name: str) -> str:
    return "ruda_" + re.sub(r"[\W_]+", "_", kernel_name, flags=re.ASCII).strip("_")[:48]
