from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError

from nbgpu._code.body import compile_body
from nbgpu._magics.line import parse_debug, parse_map, parse_options, parse_pool
from nbgpu._magics.options import GPU_ALL, GPU_MAP, GPU_SETUP, GRAMMARS

POOL = object()


def names():
    return {"n": 3, "rate": 0.01, "folder": Path("my runs"), "ranks": [0, 2], "big": POOL, "pools": [POOL]}


@pytest.mark.parametrize(
    ("line", "target", "items", "options"),
    [
        ("j in range(2)", "j", [0, 1], {}),
        ("for j in range(2):", "j", [0, 1], {}),
        ("-o r for j in range(2): -q", "j", [0, 1], {"out": "r", "quiet": True}),
        ("j in range(2):-o r", "j", [0, 1], {"out": "r"}),
        ("\tj\tin\trange(2)\t--out=r", "j", [0, 1], {"out": "r"}),
        ("form in ranks", "form", [0, 2], {}),
        ("for(a,b)in[(1,2)]", "(a,b)", [(1, 2)], {}),
        ("i, (a, *b) in enumerate(['xy'])", "i, (a, *b)", [(0, "xy")], {}),
        ("index in 1, *ranks", "index", [1, 0, 2], {}),
        ("x in [k for k in ranks if k in ranks[1:]]", "x", [2], {}),
        ("x in {'a': 1}", "x", ["a"], {}),
        ("x in {n}", "x", [3], {}),
        ("x in ['$n', '{n}', ' -o r', '#', ':', '\\'']", "x", ["$n", "{n}", " -o r", "#", ":", "'"], {}),
        ("x in ['''it's -q''']", "x", ["it's -q"], {}),
        ("x in [n -q for q in ranks] -q", "x", [3, 1], {"quiet": True}),
        ("x in ranks if 4 -n else []", "x", [0, 2], {}),
        ("x in ranks # it's: -o r", "x", [0, 2], {}),
        ("x in ranks -o r  # it's -q", "x", [0, 2], {"out": "r"}),
        ("x in ranks -q# quiet", "x", [0, 2], {"quiet": True}),
    ],
)
def test_a_line_gives_its_target_items_and_options(line, target, items, options):
    parsed = parse_map(line, names())
    assert (parsed.target, list(eval(parsed.items, names())), parsed.options) == (target, items, options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("--keep-going --isolate --background", {"keep_going": True, "isolate": True, "background": True}),
        ("--retries 0 --timeout 1.5 --to cpu", {"retries": 0, "timeout": 1.5, "to": "cpu"}),
        ("--resume -o r --seed off", {"resume": True, "out": "r", "seed": "off"}),
        ("--seed $n --retries {n + 1} --timeout=${rate}", {"seed": 3, "retries": 4, "timeout": 0.01}),
        ("-o r{n}", {"out": "r3"}),
        ("--pool big", {"pool": POOL}),
        ("--pool pools[0]", {"pool": POOL}),
        ("--pool $big", {"pool": POOL}),
        ("--checkpoint $folder", {"checkpoint": "my runs"}),
        ("--checkpoint $folder.name/a", {"checkpoint": "my runs/a"}),
        ("--checkpoint 'a b/{rate:.0e}'", {"checkpoint": "a b/1e-02"}),
        ("--checkpoint {'a}' + \"b\"}", {"checkpoint": "a}b"}),
        ("--checkpoint {{n}}$$n#1", {"checkpoint": "{n}$n#1"}),
        (r"--checkpoint C:\new\runs", {"checkpoint": r"C:\new\runs"}),
        ("--checkpoint ~/runs", {"checkpoint": str(Path.home()) + "/runs"}),
    ],
)
def test_options_mean_the_same_before_and_after_the_loop(text, options):
    assert parse_map(f"{text} j in ranks", names()).options == options
    assert parse_map(f"j in ranks {text}", names()).options == options


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--background", "needs the loop's heading"),
        ("j in ranks --copy x", "is for a cell with a whole `for` loop"),
        ("range(4)", "needs a loop"),
        ("j -q in ranks", "needs a loop"),
        ("-o j in ranks", "name for the item is missing"),
        ("j in -o r", "items are missing"),
        ("f(j) in ranks", "`f(j)` cannot be the target"),
        ("j in range(4", "`range(4` is not a Python expression"),
        ("j in (yield)", "is not a Python expression"),
        ("j in $ranks", "without `$`"),
        ("j in ranks: j + 1", "Code goes on the lines below"),
        ("j in ranks --keep", "no option --keep. Did you mean --keep-going?"),
        ("j in ranks --keep_going", "Did you mean --keep-going?"),
        ("j in ranks -x 2", "no option -x. It has -o, --out, --pool"),
        ("j in ranks -n 2", "no option -n. Choose the workers in a cell before it, with %gpu_pool -n"),
        ("--re 2 j in ranks", "Did you mean --retries or --resume?"),
        ("j in ranks -q --timout 2", "Did you mean --timeout?"),
        ("j in ranks --gpus 0", "with %gpu_pool --gpus"),
        ("j in ranks -n4", "with %gpu_pool -n"),
        ("j in ranks --worker 4", "with %gpu_pool -n"),
        ("j in ranks --output x", "Did you mean -o or --out?"),
        ("j in ranks as r", "Did you mean -o or --out?"),
        ("o r j in ranks", "Did you mean -o or --out?"),
        ("j in ranks -keep-going", "Did you mean --keep-going?"),
        ("keep-going", "Did you mean --keep-going?"),
        ("j in ranks seed=3", "Did you mean --seed?"),
        ("j in ranks, seed=3", "Did you mean --seed?"),
        ("j in ranks -q seed 3", "Did you mean --seed?"),
        ("j in ranks -- seed 3", "Did you mean --seed?"),
        ("j in ranks \u2013seed 3", "Did you mean --seed? Type plain hyphens"),
        ("\u2014keep-going", "Did you mean --keep-going? Type plain hyphens"),
        ("j in ranks --on 0", "--on is an option of %%gpu_all"),
        ("j in ranks -o", "-o needs a value"),
        ("j in ranks -o -q", "-o needs a value"),
        ("j in ranks --out= r", "--out needs a value"),
        ("j in ranks -o a.b", "-o must be a variable's name, not 'a.b'"),
        ("j in ranks -o class", "must be a variable's name"),
        ("-o a j in ranks --out b", "--out is given twice"),
        ("j in ranks --quiet=1", "--quiet takes no value"),
        ("j in ranks --retries -1", "--retries must be a whole number"),
        ("j in ranks --retries $rate", "not 0.01"),
        ("j in ranks --timeout nan", "--timeout must be a number of seconds"),
        ("j in ranks --timeout 0", "above 0"),
        ("j in ranks --to gpu", "--to must be cpu or cuda"),
        ("j in ranks --seed on", "or off"),
        ("j in ranks --resume", "add -o NAME or --checkpoint DIR"),
        ("j in ranks --pool nowhere", "name 'nowhere' is not defined"),
        ("j in ranks --checkpoint $nowhere", "name 'nowhere' is not defined"),
        ("j in ranks --checkpoint a/{nowhere}", "name 'nowhere' is not defined"),
        ("j in ranks --checkpoint {worker}", "name 'worker' is not defined"),
        ("j in ranks --checkpoint {1 / 0}", "ZeroDivisionError"),
        ("j in ranks --checkpoint {n +}", "is not a Python expression"),
        ("j in ranks --checkpoint {None}", "must be a folder"),
        ("j in ranks --checkpoint ''", "must be a folder"),
        ("j in ranks --checkpoint {n", "never closed"),
        ("j in ranks --checkpoint 'a", "never closed"),
    ],
)
def test_a_wrong_line_names_the_fault_and_shows_the_form(line, message):
    with pytest.raises(UsageError) as caught:
        parse_map(line, names())
    assert message in str(caught.value)
    assert "%%gpu_map [options] [for] TARGET in EXPR[:] [options]" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "action", "options"),
    [
        ("", "status", {}),
        ("stop # for now", "stop", {}),
        ("-n $n", "start", {"processes": 3}),
        ("-n 2 restart --gpus 2,0", "restart", {"processes": 2, "gpus": [2, 0]}),
        ("--gpus all", "start", {"gpus": None}),
        ("--gpus none", "start", {"gpus": []}),
        ("--gpus $ranks --per-gpu auto", "start", {"gpus": [0, 2], "per_gpu": "auto"}),
        ("--gpus $n --per-gpu 2", "start", {"gpus": [3], "per_gpu": 2}),
        ("--env A=c/{worker}/$n --env B=", "start", {"env": {"A": "c/{worker}/3", "B": ""}}),
        ("--env FLAGS='--a=1 --b' --env=C=1", "start", {"env": {"FLAGS": "--a=1 --b", "C": "1"}}),
        ("--ray ray://head:10001", "start", {"ray": "ray://head:10001"}),
    ],
)
def test_a_pool_line_gives_its_action_and_options(line, action, options):
    assert parse_pool(line, names()) == (action, options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check -n 2", "`check` takes no options"),
        ("sta", "not one of status, start, restart, stop"),
        ("4", "write -n 4"),
        ("start stop", "`stop` is not an option"),
        ("stop -n 2", "takes no options"),
        ("-n 0", "1 or more"),
        ("-n {True}", "1 or more"),
        ("--gpus 0,0", "different indices"),
        ("--gpus cuda:0", "different indices"),
        ("--per 2", "Did you mean --per-gpu?"),
        ("--workers 2", "Did you mean -n?"),
        ("gpus=0", "Did you mean --gpus?"),
        ("--device cpu", "--gpus none for the CPU"),
        ("--timeout 3", "--timeout is an option of %%gpu_map and %%gpu_all"),
        ("--env A", "KEY=VALUE"),
    ],
)
def test_a_wrong_pool_line_names_the_fault(line, message):
    with pytest.raises(UsageError) as caught:
        parse_pool(line, names())
    assert message in str(caught.value)


def test_the_other_magics_have_only_their_own_options():
    assert parse_options(GPU_ALL, "--on 0,2 --distributed", {}) == {"on": [0, 2], "distributed": True}
    assert parse_options(GPU_SETUP, "--pool big", names()) == {"pool": POOL}
    with pytest.raises(UsageError, match="%%gpu_setup has no option -o. It has --pool"):
        parse_options(GPU_SETUP, "-o r", {})
    with pytest.raises(UsageError, match="--on must be different worker indices"):
        parse_options(GPU_ALL, "--on {[]}", {})


def test_a_field_whose_error_cannot_be_printed_gives_a_usage_error():
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    def fail():
        raise Unprintable

    with pytest.raises(UsageError, match="has no value: Unprintable"):
        parse_map("i in [] --retries {fail()}", {"fail": fail})


def test_debug_takes_at_most_one_index():
    assert [parse_debug(line, names()) for line in ("", "0", "$n")] == [None, 0, 3]
    for line in ("x", "-1", "1 2"):
        with pytest.raises(UsageError, match=r"%gpu_debug \[INDEX\]"):
            parse_debug(line, names())


PIECES = [
    *sorted({name for grammar in GRAMMARS for name in (*grammar.by_name, *grammar.actions)}),
    *("for", "in", "j", "n", "ranks", "big", "rate", "0", "2", "-1", "1e999", "all", "off", "cpu"),
    *("lambda", "yield", "await", "*", "'''", "$n", "{n}", "{ranks}"),
    *"()[]{}'\"\\:,#$=-.!\n\0é",
]
pieces = st.lists(st.sampled_from(PIECES + [" "] * 20), max_size=12).map("".join)
words = st.lists(st.sampled_from(PIECES), max_size=5).map(" ".join)
lines = (
    st.text() | pieces | words | st.builds("{} j{} in ranks {}".format, *[st.just("") | words | pieces] * 3)
)


@settings(derandomize=True, database=None, deadline=None, max_examples=1000)
@given(lines)
def test_any_text_gives_a_parse_or_a_usage_error(line):
    def map_with_its_body(line, namespace):
        parsed = parse_map(line, namespace)
        if isinstance(parsed, dict):  # The cell is to have the loop.
            return
        assert parsed.options.keys() <= {option.key for option in GPU_MAP.options}
        compile_body("1", parsed.target)

    def all_workers(line, namespace):
        parse_options(GPU_ALL, line, namespace)

    for parse in (map_with_its_body, all_workers, parse_pool, parse_debug):
        try:
            parse(line, names())
        except UsageError as error:
            assert "\nForm: " in str(error)
