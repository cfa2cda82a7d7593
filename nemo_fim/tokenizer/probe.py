"""A fixed text on which tokenizers are compared. Stored fingerprints depend on it, so it never changes."""

PROBE = (
    'def parse_http2(self, xs: list[int] = [10, 200, 34567], name="it\'s") -> None:\n'
    '    """Don\'t merge: we\'ll see.  Two  spaces."""\n\n\n'
    "    for i, CamelCase in enumerate(xs):\n"
    "        if i >= 0x1F and (name != 'a b' or not xs[-1]):\n"
    "            return {i: 3.14159e-10}  # done;\n"
    "\t\twhile (p->next) { p++; }\r\n"
    "}\n \n  \n"
    "// naïve café, 日本語のコメント。\n"
    '<div class="x">$HOME/.config 🙂</div>\n'
)
