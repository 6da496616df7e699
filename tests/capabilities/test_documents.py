"""What `Knowledge` makes of each kind of document, and of each encoding."""

import datetime
import io
import sys
from zipfile import ZipFile

import docx
import openpyxl
import pptx
import pytest

import perdure
from perdure.capabilities import Files, Skills
from tests.capabilities.obedient import obedient, order
from tests.capabilities.test_knowledge import found


async def best(folder, query):
    return (await found(folder, query))[0]


def cell(text, row, column):
    lines = [[each.strip() for each in line.split("|")] for line in text.split("\n") if "|" in line]
    header = next(line for line in lines if column in line)
    return next(line for line in lines if row in line)[header.index(column)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Возврат денег в течение 30 дней. Refund.", "cp1251"),
        ("Zwrot pieniędzy jest możliwy w ciągu trzydziestu dni. Refund.", "cp1250"),
        ("返品は三十日以内にお願いします。Refund.", "shift_jis"),
        ("请在三十天之内办理退款手续，谢谢您的合作。Refund.", "gbk"),  # noqa: RUF001
        ("Refund a+AGE-b ~{ab~}", "ascii"),
    ],
)
async def test_every_reader_detects_the_encoding(tmp_path, text, encoding):
    (tmp_path / "SKILL.md").write_bytes(text.encode(encoding))
    assert (await best(tmp_path, "refund"))["text"] == text
    agent = obedient(Files(tmp_path), Skills(tmp_path))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert (await rt.run(agent, order("read_file", path="SKILL.md"))).endswith(f"\n{text}")
        assert await rt.run(agent, order("load_skill", name=tmp_path.name)) == text


async def test_an_accent_after_much_plain_text_is_read(tmp_path):
    (tmp_path / "a.txt").write_bytes(("plain words\n" * 20_000 + "\nzebra café").encode())
    assert (await best(tmp_path, "zebra"))["text"].endswith("zebra café")


async def test_html_keeps_columns_and_scripts(tmp_path):
    (tmp_path / "a.html").write_text(
        "<title>Tariff</title><form><p>Up to 10<sup>6</sup> litres of H<sub>2</sub>O"
        '<img alt="Chart" src="data:image/png;base64,AAAA"><svg><text>icon</text></svg></p>'
        "<table><tr><td></td><th>Basic</th><th>Plus</th></tr>"
        "<tr><th rowspan=2>Fee</th><td>10</td><td>25</td></tr><tr><td>11</td><td>26</td></tr></table>"
        "<details><summary>Why?</summary>Because.</details></form>"
    )
    text = (await best(tmp_path, "h2o"))["text"]
    assert (cell(text, "Fee", "Plus"), cell(text, "11", "Plus")) == ("25", "26")
    assert "10<sup>6</sup>" in text and "Because." in text and "base64" not in text
    assert (await best(tmp_path, "tariff"))["text"] == text


async def test_word_keeps_headings_columns_and_scripts(tmp_path):
    document = docx.Document()
    document.add_heading("Lab", 1)
    document.add_heading("Limits", 2)
    document.add_paragraph("At most 10").add_run("6").font.superscript = True
    table = document.add_table(2, 3)
    for row, texts in zip(table.rows, [["", "Basic", "Plus"], ["Fee", "10", "25"]], strict=True):
        for each, text in zip(row.cells, texts, strict=True):
            each.text = text
    document.save(tmp_path / "a.docx")
    hit = await best(tmp_path, "fee")
    assert (hit["heading"], hit["place"], cell(hit["text"], "Fee", "Plus")) == (
        "Lab > Limits",
        "part 1",
        "25",
    )
    assert "10<sup>6</sup>" in hit["text"]


async def test_a_document_that_the_converter_cuts_short_is_named(tmp_path, caplog):
    docx.Document().save(empty := io.BytesIO())
    nested = b"<w:tbl><w:tr><w:tc>" * 2000 + b"<w:p><w:r><w:t>zebra</w:t></w:r></w:p>"
    nested += b"</w:tc></w:tr></w:tbl>" * 2000
    with ZipFile(empty) as source, ZipFile(tmp_path / "a.docx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"<w:body>", b"<w:body>" + nested))
    assert await found(tmp_path, "zebra") == []
    assert "a.docx is too large or too deeply nested" in caplog.text


async def test_excel_gives_values_as_shown_under_a_header_below_a_title(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Prices"
    for row in ["Report"], [], ["Item", "Code", "Share", "Since"]:
        sheet.append(row)
    for number in range(90):
        sheet.append([f"tea{number}", "007", 0.15, datetime.date(2024, 2, 1)])
        sheet.cell(sheet.max_row, 3).number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    hit = await best(tmp_path, "tea88")
    values = [cell(hit["text"], "tea88", column) for column in ("Code", "Share", "Since")]
    assert (hit["heading"], values) == ("Prices", ["007", "15%", "2024-02-01"])


@pytest.mark.parametrize(
    ("value", "format", "shown"),
    [
        (datetime.time(9, 30), "h:mm:ss", "09:30:00"),
        (datetime.timedelta(hours=36), "[h]:mm:ss", "36:00:00"),
        (1234, "00000", "01234"),
        (5551234, "000-0000", "555-1234"),
    ],
)
async def test_excel_gives_times_and_codes_as_shown(tmp_path, value, format, shown):
    book = openpyxl.Workbook()
    book.active.append(["Shop", "Value"])
    book.active.append(["zebra", value])
    book.active["B2"].number_format = format
    book.save(tmp_path / "a.xlsx")
    assert cell((await best(tmp_path, "zebra"))["text"], "zebra", "Value") == shown


async def test_excel_gives_notes_and_what_a_filter_or_a_fold_hides(tmp_path, caplog):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in ["Item", "Fee", "Tax"], ["lion", 1, 2], ["zebra", 3, 4]:
        sheet.append(row)
    sheet.auto_filter.ref = "A1:C3"
    sheet.auto_filter.add_filter_column(0, ["lion"])
    sheet.row_dimensions[3].hidden = True
    sheet.column_dimensions.group("B", hidden=True)
    sheet["A2"].comment = openpyxl.comments.Comment("It bites.", "keeper")
    book.save(tmp_path / "a.xlsx")
    assert cell((await best(tmp_path, "zebra"))["text"], "zebra", "Fee") == "3"
    assert "A2: It bites." in (await best(tmp_path, "bites"))["text"]
    assert "hidden" not in caplog.text


async def test_what_an_author_has_hidden_is_named_and_not_searched(tmp_path, caplog):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in ["Item", "Fee", "Cost"], ["zebra", 1, "secret"], ["secret", 3, 4]:
        sheet.append(row)
    sheet.row_dimensions[3].hidden = True
    sheet.column_dimensions["C"].hidden = True
    for state in "hidden", "veryHidden":
        book.create_sheet(state).append(["secret"])
        book[state].sheet_state = state
    for each in sheet["C2"], sheet["A3"], book["hidden"]["A1"]:
        each.comment = openpyxl.comments.Comment("secret", "keeper")
    book.save(tmp_path / "a.xlsx")
    deck = pptx.Presentation()
    for title in "", "secret", "lion":
        slide = deck.slides.add_slide(deck.slide_layouts[5 if title else 6])
        if title:
            slide.shapes.title.text = slide.notes_slide.notes_text_frame.text = title
    deck.slides[1].element.set("show", "0")
    deck.save(tmp_path / "a.pptx")
    hits = await found(tmp_path, "secret zebra lion")
    assert sorted(hit["heading"] for hit in hits) == ["Sheet", "lion"] and "secret" not in str(hits)
    assert "rows of 'Sheet', columns of 'Sheet', sheet 'hidden', sheet 'veryHidden'" in caplog.text
    assert "a.pptx has hidden parts, which are not searched: slide 2" in caplog.text


@pytest.mark.parametrize("name", ["a.xlsx", "a.docx"])
async def test_a_merged_cell_counts_for_all_that_it_covers(tmp_path, name):
    rows = [["Tariff", "", "", ""], ["Region", "Item", "Fee", ""], ["", "", "Basic", "Plus"]]
    rows += [["" if n else "North", f"item{n}" + " and more" * 10, "7", ""] for n in range(12)]
    merged = [(0, 0, 0, 3), (1, 0, 2, 0), (1, 1, 2, 1), (1, 2, 1, 3), (3, 0, 14, 0), (14, 2, 14, 3)]
    if name == "a.xlsx":
        file = openpyxl.Workbook()
        for row in rows:
            file.active.append(row)
        for top, left, bottom, right in merged:
            file.active.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
    else:
        file = docx.Document()
        table = file.add_table(len(rows), 4)
        for row, texts in zip(table.rows, rows, strict=True):
            for each, text in zip(row.cells, texts, strict=True):
                each.text = text
        for top, left, bottom, right in merged:
            table.cell(top, left).merge(table.cell(bottom, right))
    file.save(tmp_path / name)
    hit = await best(tmp_path, "item11")
    last = rows[-1][1]
    assert [cell(hit["text"], last, column) for column in ("Region", "Basic", "Plus")] == ["North", "7", "7"]
    assert hit["text"].startswith("| Region | Item | Fee | Fee |") and "item0" not in hit["text"]


async def test_page_headers_and_footers_are_in_no_section_of_the_text(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.sections[0].footer.paragraphs[0].text = "Valid until May"
    document.add_heading("Fees", 1)
    document.add_paragraph("Ten euros")
    document.add_section()
    document.add_paragraph("a month")
    document.save(tmp_path / "a.docx")
    assert "May" not in (await best(tmp_path, "euros"))["text"]
    hit = await best(tmp_path, "draft")
    assert (hit["heading"], hit["text"]) == ("Page headers and footers", "Draft\n\nValid until May")


@pytest.mark.parametrize("top", ["", "sep=;\n", '\ufeff"sep=;"\r\n'])
async def test_a_csv_file_with_no_header_gives_each_row_once(tmp_path, top):
    (tmp_path / "a.csv").write_text(top + "".join(f"tea {n};{n},50\n" for n in range(200)), "utf-8")
    rows = [row for hit in await found(tmp_path, "tea", limit=50) for row in hit["text"].split("\n")]
    assert sorted(rows) == sorted(f"| tea {n} | {n},50 |" for n in range(200))


async def test_decimal_commas_in_a_single_column_do_not_separate(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"Price\r\n1,50\r\n1.200,00\r\n-3\r\n")
    assert (await best(tmp_path, "price"))["text"].endswith("| 1,50 |\n| 1.200,00 |\n| -3 |")


async def test_an_unclear_separator_must_be_named(tmp_path, caplog):
    rows = "Smith, J;London\nLee, K;Paris\n"
    (tmp_path / "a.csv").write_text(rows)
    (tmp_path / "b.csv").write_text("sep=;\n" + rows)
    [hit] = await found(tmp_path, "paris")
    assert hit["file"] == "b.csv" and hit["text"].endswith("| Lee, K | Paris |")
    assert "a.csv has no clear separator" in caplog.text


async def test_a_slide_is_a_passage_with_its_notes(tmp_path):
    deck = pptx.Presentation()
    for title, body in ("Plan", "Horses"), ("Risks", "Zebras"):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text = title
        slide.placeholders[1].text = body
    slide.notes_slide.notes_text_frame.text = "They bite."
    deck.save(tmp_path / "a.pptx")
    hit = await best(tmp_path, "zebra")
    assert hit["heading"] == "Risks" and "They bite." in hit["text"] and "Horses" not in hit["text"]


@pytest.mark.parametrize(
    ("name", "top", "row"),
    [
        ("a.md", "| Grade | Sick | Study |\n|---|---|---|", "| {} | {} | 1 |"),
        ("a.md", "Grade | Sick | Study\n:-- | --: | ---", "{} | {} | 1"),
        ("a.html", "<table><tr><th>Grade<th>Sick<th>Study", "<tr><td>{}<td>{}<td>1"),
        ("a.csv", "Grade,Sick,Study", '{},{},"1,5"'),
        ("a.csv", "sep=;\nLeave\n\nGrade;Sick;Study", "{};{};1,5"),
        ("a.csv", "Who,Days,\nGrade,Sick,Study", "{},{},1"),
        ("a.csv", "Exported,Monday\nGrade,Sick,Study", "{},{},1"),
        ("a.csv", ",Leave\n,Grade,Sick,Study", ",{},{},1"),
        ("a.csv", "Grade,Sick,", "{},{},1"),
        ("a.csv", "sep=|\nGrade|Sick|Study", "{}|{}|1,5;2"),
        ("a.tsv", "Grade\tSick\tStudy", "{}\t{}\t1"),
    ],
)
async def test_every_row_of_a_long_table_is_under_its_header(tmp_path, name, top, row):
    (tmp_path / name).write_text("\n".join([top, *(row.format(f"grade{n}", n + 5) for n in range(200))]))
    texts = [hit["text"] for hit in await found(tmp_path, "sick", limit=50)]
    assert len(texts) > 2 and max(map(len, texts)) <= 1000
    for number in range(200):
        text = next(each for each in texts if f"grade{number} " in each)
        assert cell(text, f"grade{number}", "Sick") == str(number + 5)


async def test_a_row_too_wide_for_a_passage_names_its_columns_and_itself(tmp_path):
    rows = [[f"{start}{n}" for n in range(200)] for start in ("column", "ann", "bob")]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
    text = (await best(tmp_path, "ann150"))["text"]
    assert text.startswith("column0: ann0\n") and "column150: ann150\n" in text and len(text) <= 1000


@pytest.mark.parametrize(("name", "module"), [("a.docx", "office_oxide"), ("a.csv", "clevercsv")])
async def test_without_the_extra_a_file_is_named_and_skipped(tmp_path, monkeypatch, caplog, name, module):
    (tmp_path / name).write_text("zebra")
    monkeypatch.setitem(sys.modules, module, None)
    assert await found(tmp_path, "zebra") == []
    assert f"{name} is a" in caplog.text and "[office] extra" in caplog.text


@pytest.mark.parametrize(
    ("written", "typed"),
    [("كِتَاب", "كتاب"), ("كتاب", "كِتَاب"), ("كتـــاب", "كتاب"), ("שָׁלוֹם", "שלום"), ("re\xadfund", "refund")],
)
async def test_optional_marks_hide_no_word(tmp_path, written, typed):
    (tmp_path / "a.txt").write_text(written, "utf-8")
    assert (await best(tmp_path, typed))["text"] == written


@pytest.mark.parametrize(
    ("path", "why"),
    [
        (".curated/triage/SKILL.md", ".curated is hidden"),
        (".claude/skills/triage/SKILL.md", ".claude is hidden"),
        ("a/b/c/d/e/SKILL.md", "over 4 folders deep"),
        ("triage.zip", "No folder here has a file named SKILL.md"),
    ],
)
async def test_a_folder_that_gives_no_skills_says_why(tmp_path, path, why):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("Sort tickets.")
    async with perdure.connect("memory://", agents=[obedient(Skills(tmp_path))]) as rt:
        assert why in (await rt.health())["Skills"].detail
