"""`file:PATH`: tables as spreadsheets save them, arrays, and directories of images."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fsbench_tasks.file import FileTask
from fsbench_tasks.holdout import select_test_rows
from fsbench_tasks.user_data import arrays, images, raw_data, tables
from fsbench_tasks.user_data.cells import parse_number
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from PIL import Image

from fsbench import InputError, inspect_model

pytestmark = pytest.mark.usefixtures("fsbench")


def make_table(count=100):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "Âge": rng.integers(20, 90, count),
            "dose, mg": rng.normal(1500, 900, count).round(2),
            "site": rng.choice(["Köln", "Lyon", "New York"], count),
        }
    )
    table["outcome"] = np.where(table["Âge"] + rng.normal(0, 5, count) > 65, "Ill", "Well")
    table.loc[::7, "dose, mg"] = np.nan
    return table


def load_task(table=None, path="Patients.csv", **task_settings):
    (make_table() if table is None else table).to_csv(path, index=False)
    return FileTask(path=path, **task_settings)


def get_arrays(task):
    return *task.training_data(), *task.test_data()


def get_input_names(task):
    return [column["name"] for column in task.preprocessing["columns"]]


CSV, GERMAN_CSV = make_table().to_csv(index=False), make_table().to_csv(index=False, sep=";", decimal=",")
VARIANTS = {
    "byte order mark": CSV.encode("utf-8-sig"),
    "utf-16 tabs": make_table().to_csv(index=False, sep="\t").encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "full-width letters": CSV.replace("Ill", "Ｉｌｌ", 1),
    "crlf": CSV.replace("\n", "\r\n"),
    "semicolons": make_table().to_csv(index=False, sep=";"),
    "decimal commas": GERMAN_CSV,
    "quoted decimal commas": make_table().to_csv(index=False, decimal=","),
    "thousands": make_table().to_csv(index=False, float_format="{:,.2f}".format),
    "blank rows": "\n" + CSV.replace("Ill\n", "Ill\n,,,\n\n"),
    "title": "Trial results\n\n" + CSV,
    "padded title and note": "Trial results;;;\n;;;\n" + GERMAN_CSV + ";;;\nSource: ward 3;;;\n",
    "total": CSV + "Total,150000.5,,100\n",
    "shuffled index": make_table().set_axis(np.random.default_rng(0).permutation(900)[:100]).to_csv(),
    "blank columns": CSV.replace("\n", ",,\n"),
    "index column": make_table().to_csv(),
    "spelling": CSV.replace("Lyon,Ill", " LYON ,ill").replace("Köln,Ill", "Ko\u0308ln,Ill"),
    "missing markers": make_table().to_csv(index=False, na_rep="N/A"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_spreadsheets_save_it_gives_the_data_of_a_clean_one(variant):
    content = VARIANTS[variant]
    Path("saved.CSV").write_bytes(content.encode() if isinstance(content, str) else content)
    assert_equal(get_arrays(FileTask(path="saved.CSV")), get_arrays(load_task()))


def test_a_file_without_a_header_keeps_its_first_row():
    make_table()[1:].to_csv("bare.csv", index=False, header=False)
    assert_equal(get_arrays(FileTask(path="bare.csv")), get_arrays(load_task(make_table()[1:])))


@pytest.mark.parametrize(
    ("columns", "has_header"), [(["400", "402", "site", "kind"], True), (["a", "b"], False)]
)
def test_a_header_is_a_first_row_that_does_not_fit_its_columns(columns, has_header):
    make_table().iloc[:, -len(columns) :].to_csv("t.csv", index=False, header=has_header and columns)
    assert len(tables.read_table(Path("t.csv"), "auto")[0]) == 100


def test_aligned_columns_and_late_quotes_are_read():
    Path("t.data").write_text("  3.10 12.40  0.50\n 12.40  3.10  0.50\n" * 10)
    assert tables.read_table(Path("t.data"), "auto")[0].iloc[1].tolist() == ["12.40", "3.10", "0.50"]
    Path("t.csv").write_text("a,b,c\n" + "0.1,Paris,0.2\n" * 4000 + '0.1,"Washington, DC",0.2\n')
    assert tables.read_table(Path("t.csv"), "auto")[0].iloc[-1, 1] == "Washington, DC"


def test_a_class_with_a_stray_period_is_refused():
    table = make_table()
    table.loc[0, "outcome"] = "Ill."
    with pytest.raises(InputError, match=r"'ill' and 'ill\.', which differ only in a period"):
        load_task(table).training_data()


def test_a_minus_sign_can_be_a_class():
    assert load_task(make_table().replace({"Ill": "+", "Well": "-"})).preprocessing["classes"] == ["+", "-"]


def test_a_column_with_one_number_and_gaps_is_not_scaled_by_its_rounding_error():
    table = make_table().assign(site=[0.1, np.nan] * 50)
    assert np.abs(load_task(table).encode(table.assign(site=0.2))).max() < 5


def test_a_data_frame_is_encoded_like_its_file():
    task = load_task(make_table().assign(site=[1, 2, 3, np.nan] * 25), categorical="site")
    assert_equal(task.encode(pd.read_csv(task.path)), task.encode(task.path))


def test_encoding_matches_scikit_learn_fitted_on_the_training_rows():
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table, task = make_table(), load_task()
    test_rows = {row.tobytes() for row in task.test_data().x}
    is_test = np.array([row.tobytes() in test_rows for row in task.encode(table)])
    numbers, imputer = table[["Âge", "dose, mg"]], SimpleImputer(strategy="median")
    scaler = StandardScaler().fit(imputer.fit_transform(numbers[~is_test]))
    sites = OneHotEncoder(sparse_output=False).fit_transform(table[["site"]])
    expected = np.c_[scaler.transform(imputer.transform(numbers)), table["dose, mg"].isna(), sites]
    assert_allclose(task.training_data().x, expected[~is_test], atol=1e-6)
    assert_allclose(task.test_data().x, expected[is_test], atol=1e-6)
    assert_equal(
        np.bincount(task.test_data().y), (0.2 * table["outcome"].value_counts().sort_index()).round().values
    )

    table.loc[is_test, ["dose, mg", "site"]] = np.array(
        [[1e6 + i, "Oslo"] for i in range(is_test.sum())], object
    )
    assert_equal(tuple(load_task(table).training_data()), tuple(task.training_data()))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=1, max_size=200))
def test_the_split_keeps_groups_together_and_every_class_in_training(rows):
    groups = pd.factorize(np.array(rows)[:, 0])[0]
    labels = np.array(rows)[:, 1][np.unique(groups, return_index=True)[1]][groups]
    is_test = select_test_rows(groups, labels)
    assert not set(groups[is_test]) & set(groups[~is_test])
    assert set(labels[~is_test]) == set(labels)


def test_rows_that_differ_only_in_their_id_are_on_one_side():
    task = load_task(pd.concat([make_table(50)] * 3).assign(number=range(150)), target="outcome")
    assert not {row.tobytes() for row in task.training_data().x} & {
        row.tobytes() for row in task.test_data().x
    }
    assert 24 <= len(task.test_data().y) <= 30


@pytest.mark.parametrize(
    ("name", "values", "target", "reason"),
    [
        ("n", np.random.default_rng(1).permutation(100) + 5000, "outcome", "numbers the rows"),
        ("patientId", np.arange(100) // 3 * 977, "outcome", "name is that of an ID"),
        ("name", [f"P{n}" for n in range(100)], "outcome", "occur once"),
        ("code", make_table()["outcome"].map({"Ill": 7, "Well": 3}), "outcome", "copies the target"),
        (
            "status",
            make_table()["outcome"].map({"Ill": "bad", "Well": "good"}),
            "outcome",
            "copies the target",
        ),
        ("log", np.log(make_table()["Âge"]), "âge", "copies the target"),
    ],
)
def test_an_id_or_a_copy_of_the_target_is_named_and_dropped_unless_kept(name, values, target, reason):
    table = make_table().assign(**{name: values})
    task = load_task(table, target=target)
    assert len(get_input_names(task)) == 3 and name not in get_input_names(task)
    assert any(repr(name) in line and reason in line for line in task.describe_data())
    assert name in get_input_names(load_task(table, target=target, keep=name))


def test_a_sparse_input_is_no_copy_of_a_rare_class():
    table = make_table(1000).assign(flag=np.arange(1000) == 0, rare=np.arange(1000) > 994)
    assert "flag" in get_input_names(load_task(table))


def test_settings_override_what_is_inferred():
    table = make_table().assign(grade=np.arange(100) % 5 + 1)
    assert (load_task(table).classes, load_task(table).metric) == (5, "accuracy")
    assert load_task(table, kind="regression").metric == load_task(table, target="ÂGE").metric == "rmse"
    task = load_task(table, target="outcome", ignore="dose, mg", categorical="grade")
    assert task.preprocessing["columns"][-1] == {"name": "grade", "categories": list("12345")}
    assert get_input_names(task) == ["Âge", "site", "grade"]


def test_rows_without_a_target_are_dropped_and_named():
    task = load_task(target="dose, mg")
    assert len(task.training_data().y) + len(task.test_data().y) == 85
    assert any("dropped 15 row(s) without a target: 2, 9, 16" in line for line in task.describe_data())


def test_an_ambiguous_separator_needs_the_setting():
    table = make_table().assign(
        **{"dose, mg": [f"{n // 9 + 1},{n * 7 % 90}0".ljust(5, "0")[:5] for n in range(70)] + ["5"] * 30}
    )
    with pytest.raises(InputError, match=r"'1,000' in row 2 of the column 'dose, mg'.*task\.decimal"):
        load_task(table).training_data()
    point, comma = (
        load_task(table, decimal=d, keep="dose, mg").preprocessing["columns"][1] for d in ("point", "comma")
    )
    assert point["mean"] > 1000 and comma["mean"] < 10


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("1.234,5", "comma", 1234.5),
        ("−1 234.5", "point", -1234.5),
        ("$.5", "point", 0.5),
        ("12 %", "comma", 12),
        ("1e-3", "point", 0.001),
        ("1,23", "point", np.nan),
        ("1e999", "point", np.nan),
        ("$", "point", np.nan),
    ],
)
def test_numbers(text, decimal, expected):
    assert_equal(parse_number(text, decimal), expected)


@pytest.mark.parametrize(
    ("content", "task_settings", "message"),
    [
        ("", {}, "not a readable table|at least two columns"),
        ("a\n1\n2\n", {}, "at least two columns"),
        ("a,b\n1,2\n", {}, "at least 20 rows with a target, got 1"),
        (CSV + "3,<5,Lyon,Ill\n", {}, "'<5' in row 102 of the column 'dose, mg' is not a number"),
        (CSV + "3,inf,Lyon,Ill\n", {}, "'inf' in row 102"),
        (CSV + "3,5,5,Lyon,Ill\n", {}, "row 102 of bad.csv has 5 cells, but most rows have 4"),
        (CSV + "3,Lyon,Ill\n", {}, "row 102 of bad.csv has 3 cells"),
        (CSV.replace("site", "outcome"), {}, "several columns named 'outcome'"),
        (CSV.replace("Ill", "Well"), {}, "single value 'Well'"),
        (CSV, {"target": "outcom"}, "task.target: there is no column 'outcom'. Did you mean 'outcome'"),
        (CSV, {"kind": "regression"}, "requires numbers"),
        (CSV, {"ignore": "outcome"}, "names the target"),
        (CSV, {"target": "dose, mg", "kind": "classification"}, "85 classes in 85 rows"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_invalid_table_is_refused_with_its_cause(content, task_settings, message):
    Path("bad.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        FileTask(path="bad.csv", **task_settings).training_data()


def test_files_past_the_limits_are_refused_before_they_are_read(monkeypatch):
    with Path("large.csv").open("wb") as file:
        file.truncate(raw_data.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="at most 100000000"):
        FileTask(path="large.csv").training_data()
    monkeypatch.setattr(arrays, "MAX_ARRAY_BYTES", 1000)
    with zipfile.ZipFile("large.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2000))
    with pytest.raises(InputError, match="at most 1000, got 2000"):
        FileTask(path="large.npz").training_data()


def test_an_edited_file_gives_another_model():
    assert inspect_model(load_task()).params["Dense_2"]["bias"].shape == (2,)
    edited = make_table().assign(outcome=np.arange(100) % 3)
    assert inspect_model(load_task(edited)).params["Dense_2"]["bias"].shape == (3,)


def test_arrays_give_the_data_of_the_same_table():
    table = make_table().drop(columns="site")
    np.savez("arrays.npz", labels=table["outcome"].to_numpy(str), X=table.iloc[:, :2].to_numpy())
    assert_equal(get_arrays(FileTask(path="arrays.npz")), get_arrays(load_task(table)))
    np.savez("objects.npz", x=np.array([None] * 30), y=np.arange(30))
    with pytest.raises(InputError, match="without objects"):
        FileTask(path="objects.npz").training_data()


def test_a_given_test_set_is_used_without_its_training_rows():
    x, y = np.random.default_rng(0).normal(5, 3, (60, 6, 6)), np.arange(60) % 2 * 8 + 1
    np.savez("split.npz", x_train=x[:40], y_train=y[:40], x_test=x[35:], y_test=y[35:])
    task = FileTask(path="split.npz")
    assert_allclose(task.test_data().x[..., 0], x[40:], rtol=1e-6)
    prepared = task.prepare(task.training_data().x)
    assert_allclose((prepared.mean(), prepared.std(), task.classes), (0, 1, 2), atol=1e-5)


def write_images(directory, count=15):
    rng = np.random.default_rng(len(directory))
    for name, low in (("Dark", 0), ("2", 128)):
        Path(directory, name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(low, low + 128, (9 + index, 12, 3), np.uint8)
            Image.fromarray(pixels).save(f"{directory}/{name}/{index}.{('png', 'JPG')[index % 2]}")


def test_a_directory_of_images_is_learned(fsbench):
    write_images("Photos")
    Path("Photos/Dark/notes.txt").touch(), Path("Photos/Dark/._0.png").touch()
    result = fsbench(
        "run --method none --task file:Photos/ --set task.image_size=8 --set task.epochs=20 --json"
    )
    assert [(r["task"], r["scored"], r["metrics"]["accuracy"]) for r in result.json] == [
        ("file:Photos", [6], 1)
    ]
    assert "classification into '2', 'Dark'" in result.stderr and "skipped 1 file(s)" in result.stderr
    Path("Photos/Dark/0.png").write_text("not an image")
    fsbench("run --method none --task file:Photos").assert_input_error("0.png is not a readable image")


def test_directories_named_train_and_test_are_the_split():
    write_images("set/train"), write_images("set/test", 4)
    task = FileTask(path="set")
    assert (task.preprocessing["classes"], len(task.training_data().y), len(task.test_data().y)) == (
        ["2", "Dark"],
        30,
        8,
    )


def test_an_unknown_layout_of_splits_is_refused_and_class_directories_keep_their_case():
    write_images("set/seg_train"), write_images("set/seg_test", 4)
    with pytest.raises(InputError, match="looks like a split and not a class"):
        FileTask(path="set").training_data()
    Path("set/seg_train/2").rename("set/seg_train/dark")
    assert FileTask(path="set/seg_train").preprocessing["classes"] == ["Dark", "dark"]


def test_transparent_and_16_bit_images_keep_their_content():
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save("clear.png")
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save("deep.png")
    assert [set(images.read_image(Path(name), 8).flat) for name in ("clear.png", "deep.png")] == [
        {255},
        {100},
    ]


@pytest.mark.slow
def test_the_commands_work_on_a_path_in_any_directory_and_print_names_as_text(fsbench):
    Path("My data").mkdir()
    load_task(make_table().rename(columns={"outcome": "<b>=[red]\x1b"}), "My data/Trial.csv")
    arguments = (
        "--task",
        "file:My data/Trial.csv",
        "--set",
        "task.epochs=3",
        "--set",
        "task.target=<b>=[red]\x1b",
    )
    tuned = fsbench("tune --method none --trials 2", *arguments)
    assert tuned.exit_code == 0 and "the target is '<b>=[red]\\x1b'" in tuned.stderr
    result = fsbench("run --method none --jobs 2 --json", *arguments)
    assert [(r["task"], r["settings_source"]) for r in result.json] == [("file:Trial.csv", "own tuning")]
    assert result.stderr.count("the target is") == 1 and "My data" not in result.stdout
    assert "identical" in fsbench("verify results --method none", *arguments[:2]).stdout
    assert fsbench("leaderboard results").exit_code == 0
    assert not any("<b>=" in page.read_text() for page in Path("site").rglob("*.html"))
    fsbench("run --method none --task file:a/x.csv,file:b/x.csv").assert_input_error(
        "two tasks have the name"
    )
    fsbench("run --method none --task file:absent.csv").assert_input_error("absent.csv does not exist")
