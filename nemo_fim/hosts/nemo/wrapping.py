"""Wraps one of NeMo's functions or methods in place."""

import functools
from collections.abc import Callable
from typing import Any

from nemo_fim.errors import stopping_on_user_error


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            with stopping_on_user_error():
                return wrapper(original, *arguments, **keywords)

        setattr(owner, name, replacement)

    return replace
