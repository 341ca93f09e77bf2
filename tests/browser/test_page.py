"""What is in view under a busy cell."""

from playwright.sync_api import expect

from tests.browser.lab import START

RED = "[data-mime-type='application/vnd.jupyter.stderr']"

PRINTING = """
%%gpu_map i in range(200) -o r
print("item", i)
for _ in tqdm(range(3)):
    i < 199 or wait_for("printing")
i
"""

PLOTTING = """
%%gpu_map i in range(20) {}
print("item", i)
for _ in tqdm(range(3)):
    pass
plt.figure(figsize=(2.5, 1))
plt.plot([0, i])
if i == 17:
    wait_for("plotting")
    raise ValueError("diverged")
i
"""


def test_the_panel_comes_first_and_nothing_is_hidden(lab, release):
    start = f"{START}\nimport matplotlib.pyplot as plt\nfrom tqdm import tqdm"
    lab.new("busy.ipynb", start, PRINTING, PLOTTING.format(""), PLOTTING.format("--keep-going"))
    lab.run(0)

    output = lab.start(1)
    expect(lab.outputs(1).first).to_contain_text("199 of 200 items")
    release("printing")
    expect(lab.finish(1)).to_contain_text("[item 199] 100%")
    expect(lab.outputs(1)).to_have_count(2)
    expect(output.locator(RED)).to_have_count(0)

    output = lab.start(2)
    expect(lab.outputs(2).first).to_contain_text("19 of 20 items")
    release("plotting")
    lab.finish(2)
    expect(lab.outputs(2).first).to_contain_text("First failure: item 17 (17): ValueError: diverged")
    expect(lab.outputs(2).last).to_contain_text('raise ValueError("diverged")')
    assert lab.outputs(2).count() < 25

    expect(lab.run(3).locator("table", has_text="status")).to_have_count(1)
    expect(lab.outputs(3).last).to_contain_text("20 items: 19 done, 1 failed")

    lab.save("busy.ipynb")
    lab.reload()
    expect(output.locator("img")).to_have_count(20)
    assert output.locator("img").evaluate_all("all => all.every(image => image.naturalWidth > 100)")


def test_a_background_job_is_drawn_anew_after_a_reload(lab, release):
    launch = (
        "%%gpu_map i in range(3) --background --keep-going -o job\nwait_for(f'job{i}')\nprint('ended')\n1 / i"
    )
    lab.new("background.ipynb", START, launch, "job", "%%gpu_all\n1")
    lab.run(0)
    first = lab.run(1)
    release("job1")
    expect(first).to_contain_text("1 of 3 items")
    expect(first).to_contain_text("[item 1] ended")
    lab.save("background.ipynb")
    lab.reload()
    expect(first).to_contain_text("as of")

    shown = lab.run(2)
    expect(shown).to_contain_text("1 of 3 items")
    waiting = lab.start(3)
    expect(waiting).to_contain_text("Waiting for the background job of cell [2]")
    release("job0")
    expect(shown).to_contain_text("First failure: item 0 (0): ZeroDivisionError")
    lab.photograph("background")
    release("job2")
    expect(shown).to_contain_text("Ended after")
    lab.finish(3)
