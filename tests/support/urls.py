"""Turns URL patterns into paths, for tests that walk every route."""

from re import _parser


def path_matching(regex, value):
    """Return a path that the pattern matches. `value(name, path)` fills in each named group."""
    parsed = _parser.parse(regex)
    names = {number: name for name, number in parsed.state.groupdict.items()}

    def write(nodes, path):
        for kind, what in nodes:
            if kind is _parser.LITERAL:
                path += chr(what)
            elif kind is _parser.SUBPATTERN and what[0] in names:
                path += str(value(names[what[0]], path))
            elif kind is _parser.SUBPATTERN:
                path = write(what[3], path)
            elif kind is _parser.BRANCH:
                path = write(what[1][0], path)
            elif kind is _parser.MAX_REPEAT:
                path += "x" * what[0]
        return path

    return write(parsed, "")
