from nbgpu._magics.options import GRAMMARS
from tests.kernel import ROOT


def test_the_reference_names_every_magic_and_option():
    names = [name for grammar in GRAMMARS for name in (grammar.magic, *grammar.by_name)]
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in names if name not in text] == []
