import re
import runpy
from pathlib import Path

import trtregions

ROOT = Path(__file__).resolve().parents[1]


def test_every_public_name_loads_and_is_documented():
    manual = (ROOT / "docs/reference/python.md").read_text()
    for name in trtregions.__all__:
        assert getattr(trtregions, name) and name in manual


def test_every_finding_code_is_documented():
    manual = (ROOT / "docs/reference/findings.md").read_text()
    source = "".join(path.read_text() for path in (ROOT / "trtregions").rglob("*.py"))
    codes = set(re.findall(r'(?:Site|Blocker)\(\s*"([a-z0-9-]+)"', source))
    assert len(codes) > 15
    assert [code for code in codes if f"`{code}`" not in manual] == []


def test_the_generated_tables_are_current():
    refreshed = runpy.run_path(str(ROOT / "scripts/write_tables.py"))["refreshed"]
    for page in (ROOT / "docs").rglob("*.md"):
        text = page.read_text("utf-8")
        assert refreshed(text) == text, "run scripts/write_tables.py"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page, file, anchor)
