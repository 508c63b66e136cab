"""What the source must keep to for a path prefix, which tests/e2e tries in a browser."""

import re

from tests.support.pages import ROOT


def test_no_route_hands_out_a_path_without_the_prefix():
    bare = re.compile(r"""(?:Location": |location = |redirect\()f?"/|(?:href|src|action)="/""")
    files = [*ROOT.glob("registry/**/*.*"), *ROOT.glob("inference/**/*.*")]
    sources = [file for file in files if file.suffix in (".py", ".html")]
    assert sources
    assert [file for file in sources if bare.search(file.read_text())] == []
