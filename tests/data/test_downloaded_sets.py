"""Labels as Kaggle, Roboflow, Label Studio, Hugging Face and Excel write them."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.trees import class_folders, write_images, write_lines

from apl_gym.data.formats import find_data, list_images
from apl_gym.data.table_columns import TableChoices
from apl_gym.errors import InputError

PAIRS = [("1.png", "cat"), ("2.png", "sea lion"), ("3.png", "cat")]
UPLOADS = [(f"/data/upload/7/0a1b2c3{n}-{name}", label) for n, (name, label) in enumerate(PAIRS)]


def read(path, data_root=None, **choices):
    source = find_data(path, data_root, download=False, choices=TableChoices(**choices))
    assert all((source.root / name).is_file() for images in source.listed.values() for name in images.names)
    return {
        part: [(name, source.class_names[label]) for name, label in zip(images.names, images.labels, strict=True)]
        for part, images in source.listed.items()
    }


def inside(folder, pairs=PAIRS):
    return [(f"{folder}/{name}", label) for name, label in pairs]


def task(image, *labels, **more):
    results = [[{"type": "choices", "from_name": "kind", "value": {"choices": [label]}}] for label in labels]
    annotations = [{"result": result, "was_cancelled": n > 0} for n, result in enumerate(results)]
    return {"id": 1, "data": {"photo": image, "label": "old"}, "annotations": annotations, "predictions": [], **more}


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "set", [name for name, _ in PAIRS])


TABLES = {
    "spaces.txt": [f"{name} {label}" for name, label in PAIRS],
    "ids without a header.csv": [f"{name[0]},{label}" for name, label in PAIRS],
    "ids with zeros.csv": ["image_id,width,species", *(f"00{name[0]},24,{label}" for name, label in PAIRS)],
    "_classes.csv": [
        "filename, cat, sea lion, Unlabeled",
        "1.png, 1, 0, 0",
        "2.png, 0, 1, 0",
        "3.png, 1, 0, 0",
        "4.png, 0, 0, 1",
    ],
    "one-hot.csv": ["image;cat;sea_lion", "1;1.0;0.0", "2;0.0;1.0", "3;TRUE;FALSE"],
    "studio.csv": [
        "annotation_id,annotator,created_at,id,image,kind,lead_time",
        *(f"{n},1,2024,{n},{path},{label},2.5" for n, (path, label) in enumerate(UPLOADS)),
        ",,,9,/data/upload/7/0a1b2c39-4.png,,",
    ],
    "studio.json": [json.dumps([*(task(path, label, "dog") for path, label in UPLOADS), task("4.png")], indent=1)],
    "studio-min.json": [
        json.dumps([{"image": path, "id": 1, "choice": {"choices": [label]}} for path, label in UPLOADS])
    ],
    "taxonomy.json": [
        json.dumps([{"image": path, "kind": [{"taxonomy": [["animal", label]]}]} for path, label in PAIRS])
    ],
    "mapping.json": [json.dumps(dict(PAIRS))],
    "columns.json": [json.dumps({"file": [name for name, _ in PAIRS], "label": [label for _, label in PAIRS]})],
    **{
        f"pandas {orient}.json": [pd.DataFrame(PAIRS, columns=["file", "label"]).to_json(orient=orient)]
        for orient in ("columns", "index", "split", "table")
    },
    "by path.json": [json.dumps({name: {"label": label} for name, label in PAIRS})],
    "wrapped.json": [json.dumps({"name": "pets", "version": 1, "images": PAIRS})],
    "decimals.csv": ["image;label_cat;label_sea lion", "1;1,00;0,00", "2;0;1.0e+00", "3;1.00;0.00"],
    "ids as floats.csv": ["id,breed", *(f"{name[0]}.0,{label}" for name, label in PAIRS)],
    "before a conversion.csv": [f"{name[0]}.HEIC,{label}" for name, label in PAIRS],
    "stored names.csv": [f"0a1b2c3d-{name},{label}" for name, label in PAIRS],
    "some suffixes.csv": ["file,label", "1.png,cat", "2,sea lion", "3,cat"],
    "individuals.csv": ["Image,Id", *map(",".join, PAIRS)],
    "pairs.json": [json.dumps({"labels": PAIRS})],
    "metadata.jsonl": [json.dumps({"file_name": name, "label": label, "text": name * 2}) for name, label in PAIRS],
}


@pytest.mark.parametrize("name", TABLES)
def test_each_table_gives_the_same_labels_also_through_its_folder(images, name):
    write_lines(images / name, TABLES[name])
    assert read(images / name) == read(images) == {"pool": PAIRS}
    assert list_images(images / name)[1][:3] == [name for name, _ in PAIRS]


@pytest.mark.parametrize(
    ("lines", "message", "choices"),
    [
        (
            ["id,breed,owner", "{stem},{label},Jo"],
            r"columns 'breed', 'owner'. Name one with `label_column` \(--label-column",
            {"label_column": "Breed"},
        ),
        (["{name},7,{label}"], r"2 \(as in '7'\), 3 \(as in 'cat'\).*--label-column", {"label_column": "3"}),
        (
            ["mask,photo,kind", "m{name},{name},{label}"],
            r"'mask', 'photo'.*--path-column",
            {"path_column": "photo", "label_column": "kind"},
        ),
        (["id,age,cat,sea lion", "{stem},7,{cat},{other}"], "One-hot columns", {"label_column": "cat,sea lion"}),
    ],
)
def test_an_ambiguous_table_names_its_columns_and_the_flag_that_settles_it(images, lines, message, choices):
    facts = [{"name": n, "stem": n[0], "label": c, "cat": int(c == "cat"), "other": int(c != "cat")} for n, c in PAIRS]
    write_lines(images / "a.csv", [*lines[:-1], *(lines[-1].format(**each) for each in facts)])
    with pytest.raises(InputError, match=message):
        read(images / "a.csv")
    assert read(images / "a.csv", **choices) == {"pool": PAIRS}


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.csv", ["file,cat,dog", "1.png,1,0", "2.png,1,1"], "only one label, but line 3 has 'cat', 'dog'"),
        ("a.csv", ["image,choice", '1.png,"{""choices"": [""a"", ""b""]}"'], "only one label, but line 2"),
        ("a.json", ['[{"image": "1.png", "label": [{"x": 3, "rectanglelabels": ["a"]}]}]'], "a region"),
        ("a.csv", ["file,text", *(f"{n}.png,caption {n}" for n in range(30))], "known to hold labels"),
        ("a.json", ['{"images": [{"id": 1}], "annotations": [{"id": 1}], "categories": []}'], "a list of records"),
        ("a.jsonl", ['{"file": "1.png"}', "", '{"file": '], "not valid JSON.*line 3"),
        ("a.xlsx", ["file,label"], "no workbook"),
        ("a.parquet", ["file,label"], "damaged"),
        ("a.7z", [], "Unpack it first"),
    ],
)
def test_what_is_no_table_of_classes_says_why(images, name, lines, message):
    write_lines(images / name, lines)
    with pytest.raises(InputError, match=message):
        read(images / name)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,kind,source,weight,notes", "{n},{kind},web,{n}.5,{note}"),
        ("lesion_id,image_id,dx", "H{n},{n},{kind}"),
        ("id,label,species", "{n},{odd},{kind}"),
        ("id,kind_id,kind", "{n},{odd},{kind}"),
        ("id,target,set,weight", "{n},{odd},{even},{n}.5"),
    ],
)
def test_columns_that_cannot_be_the_classes_leave_no_doubt(tmp_path, header, row):
    write_images(tmp_path, [f"{n}.png" for n in range(6)])
    kinds = ["set", "target"] * 3
    rows = (row.format(n=n, kind=kinds[n], note="ab"[n > 3], odd=n % 2, even=1 - n % 2) for n in range(6))
    write_lines(tmp_path / "a.csv", [header, *rows])
    assert read(tmp_path / "a.csv") == {"pool": [(f"{n}.png", kind) for n, kind in enumerate(kinds)]}


def test_the_keys_of_json_may_be_classes_or_parts_and_a_list_may_end_in_the_split(images):
    write_lines(images / "a.json", [json.dumps({"cat": ["1.png", "3.png"], "sea lion": ["2.png"]})])
    assert read(images / "a.json") == {"pool": PAIRS}
    records = [{"file": name, "label": label} for name, label in PAIRS]
    write_lines(images / "a.json", [json.dumps({"train": records[:2], "test": records[2:]})])
    write_lines(images / "a.txt", ["1.png cat train", "2.png sea lion train", "3.png cat test"])
    assert read(images / "a.json") == read(images / "a.txt") == {"pool": PAIRS[:2], "test": PAIRS[2:]}
    write_lines(images / "a.txt", ["1.png 5 1", "2.png 6 1", "3.png 5 2"])
    with pytest.raises(InputError, match="--label-column"):
        read(images / "a.txt")


def test_a_table_may_lie_in_a_folder_beside_the_images(images, tmp_path):
    images.rename(tmp_path / "images")
    write_lines(table := tmp_path / "annotations/a.csv", map(",".join, inside("images")))
    assert read(table) == {"pool": PAIRS}
    assert read(tmp_path) == {"pool": inside("images")}
    (tmp_path / "images").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="Put the table in the images' folder\\. If"):  # `apl label` has no data root
        list_images(table)


def test_zipped_tables_and_images_are_listed_as_they_are_read(images, tmp_path):
    write_lines(tmp_path / "table/labels.csv", map(",".join, PAIRS))
    table = Path(shutil.make_archive(tmp_path / "all/train.csv", "zip", tmp_path / "table"))
    shutil.make_archive(tmp_path / "all/train", "zip", images)
    assert list_images(table)[1] == [name for name, _ in read(table)["pool"]] == [name for name, _ in PAIRS]
    with pytest.warns(UserWarning, match=r"train\.zip is used, and not train\.csv\.zip"):
        assert list_images(Path(shutil.make_archive(tmp_path / "all", "zip", table.parent)))[1] == list(dict(PAIRS))
    with pytest.raises(InputError, match=r"only files of other kinds \(labels\.csv\)"):
        list_images(tmp_path / "table")


def test_kaggles_ids_are_those_of_the_training_images(tmp_path):
    root = write_images(tmp_path / "set", [f"{part}_images/{n}.png" for part in ("train", "test") for n in (1, 2, 3)])
    write_lines(root / "train.csv", ["id,breed", *(f"{name[0]},{label}" for name, label in PAIRS)])
    write_lines(root / "test.csv", ["id,owner", "1,Jo", "2,Al"])
    write_lines(root / "sample_submission.csv", ["id,breed", "1,cat", "2,cat"])
    archive = shutil.make_archive(tmp_path / "set", "zip", root)
    assert read(root / "train.csv") == read(root) == read(archive) == {"pool": inside("train_images")}
    assert list_images(root / "sample_submission.csv")[1] == ["test_images/1.png", "test_images/2.png"]
    (root / "train_images/2.png").unlink()
    assert "test_images/2.png" not in find_data(root / "train.csv", None, download=False).listed["pool"].names


def test_the_images_may_be_in_an_archive_and_namesakes_need_a_folder(images, tmp_path):
    write_lines(table := tmp_path / "other/labels.csv", ["id,breed", *(f"{name[0]},{label}" for name, label in PAIRS)])
    archive = shutil.make_archive(tmp_path / "other/train", "zip", images)
    assert read(table) == read(table, archive) == {"pool": PAIRS}
    for folder in ("large", "small"):
        shutil.copytree(images, table.parent / folder)
    with pytest.raises(InputError, match=r"'1' in line 2 may be any of large/1.png, small/1.png.*--data-root"):
        read(table)
    assert read(table, table.parent / "small") == {"pool": PAIRS}


def test_a_bare_name_is_looked_for_in_its_class_and_a_path_in_no_other(tmp_path):
    class_folders(tmp_path, count=2)
    write_lines(tmp_path / "a.csv", ["0.png,cat", "0.png,dog"])
    assert read(tmp_path / "a.csv") == {"pool": [("cat/0.png", "cat"), ("dog/0.png", "dog")]}
    (tmp_path / "dog/1.png").unlink()
    write_lines(tmp_path / "a.csv", ["/old/cat/0.png,cat", "/old/dog/1.png,dog"])
    assert "cat/1.png" not in find_data(tmp_path / "a.csv", None, download=False).listed["pool"].names


@pytest.mark.parametrize("name", ["_classes.csv", "metadata.jsonl"])
def test_a_table_in_each_part_gives_the_split(images, tmp_path, name):
    write_lines(images / name, TABLES[name])
    for part in ("train", "valid", "test"):
        shutil.copytree(images, tmp_path / "all" / part)
    assert read(tmp_path / "all") == {"pool": inside("train"), "val": inside("valid"), "test": inside("test")}


def test_metadata_wins_over_folders_only_with_labels(tmp_path):
    class_folders(tmp_path, ("a", "b"), 1)
    for lines in (
        ["file_name,text", "a/0.png,a cat", "b/0.png,a dog"],
        ["file,label", "a/0.png,0", "b/0.png,1"],
        ["file,label", "c.png,cat"],
    ):
        write_lines(tmp_path / "metadata.csv", lines)
        assert read(tmp_path) == {"pool": [("a/0.png", "a"), ("b/0.png", "b")]}
    write_lines(tmp_path / "metadata.csv", ["file_name,label", "a/0.png,cat", "b/0.png,dog"])
    assert read(tmp_path) == {"pool": [("a/0.png", "cat"), ("b/0.png", "dog")]}


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return book


def test_a_workbooks_table_is_found_among_its_sheets(images):
    file, rows = images / "a.xlsx", [["Photos of 2024"], [], [None, "ID", "Kind"], [None, 1, "cat"], [None, 3]]
    book = workbook(file, counts=[["kind", "count"], ["cat", 2]], photos=[*rows, [None, 2.0, "sea lion"]])
    book["photos"].merge_cells("C4:C5")
    book.save(file)
    assert read(file) == {"pool": PAIRS}
    workbook(file, Train=[("path", "label"), *PAIRS[:2]], Test=[("path", "label"), PAIRS[2]])
    assert read(file) == {"pool": PAIRS[:2], "test": PAIRS[2:]}
    book = workbook(file, old=PAIRS[:2], new=PAIRS)
    with pytest.raises(InputError, match=r"sheets 'old', 'new'.*--sheet"):
        read(file)
    assert read(file, sheet="New") == {"pool": PAIRS}
    book["new"]["XFD1048576"].number_format = "0.00"
    book.save(file)
    assert read(file, sheet="new") == {"pool": PAIRS}
    book["new"]["XFD1"] = book["new"]["A1048576"] = 1
    book.save(file)
    with pytest.raises(InputError, match="reaches to the cell XFD1048576"):
        read(file, sheet="new")


def test_an_opendocument_sheet_is_read(images):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{(cell * 2).format(*pair)}</table:table-row>" for pair in PAIRS)
    with zipfile.ZipFile(images / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')
    assert read(images / "a.ods") == {"pool": PAIRS}


def shard(file, images, labels, names=(None,) * 3, **more):
    features = {"label": {"_type": "ClassLabel", "names": ["sea lion", "cat"]}}
    cells = [{"bytes": (images / own).read_bytes(), "path": name} for (own, _), name in zip(PAIRS, names, strict=True)]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": cells, "label": labels, **more}, metadata=metadata)
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".parquet":
        pq.write_table(table, file)
    else:
        with pa.ipc.new_stream(str(file), table.schema) as stream:
            stream.write(table)
    return file


def test_parquet_has_its_images_inside(images, tmp_path):
    file = shard(tmp_path / "test-00000.parquet", images, [1, 0, 1], ["../../1.png", "cat/1.png", None], mask=[b""] * 3)
    assert read(file) == {"pool": [("1.png", "cat"), ("1-1.png", "sea lion"), ("2.png", "cat")]}
    root, names = list_images(file)
    assert [(root / name).read_bytes() for name in names] == [(images / name).read_bytes() for name, _ in PAIRS]
    with pa.ipc.new_file(str(tmp_path / "a.arrow"), (table := pq.read_table(file)).schema) as feather:
        feather.write(table)
    assert read(tmp_path / "a.arrow") == read(file)
    pq.write_table(pa.table({"path": ["1.png", "2.png"], "label": [4, 5]}), images / "a.parquet")
    assert read(images / "a.parquet") == {"pool": [("1.png", "4"), ("2.png", "5")]}


@pytest.mark.parametrize("form", ["data/{}-0000{}-of-00002.parquet", "{}/data-0000{}-of-00002.arrow"])
def test_shards_give_the_split_and_hidden_labels_are_left_out(images, tmp_path, form):
    root = write_images(tmp_path / "hub", ["preview.png"])
    for part, number, labels in (
        ("train", 0, [1, 0, 1]),
        ("train", 1, [0] * 3),
        ("validation", 0, [1] * 3),
        ("test", 0, [-1] * 3),
    ):
        shard(root / form.format(part, number), images, labels)
    found = {part: [label[0] for _, label in pairs] for part, pairs in read(root).items()}
    assert found == {"pool": list("cscsss"), "test": list("ccc")}
    assert len(list_images(root)[1]) == 12


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "a.parquet").touch()
    with pytest.raises(InputError, match=r'pip install "apl-gym\[parquet\]"'):
        read(tmp_path / "a.parquet")
