"""A sweep's table and curves. With NBGPU_SCREENSHOTS set, it leaves the README's `jupyterlab.png` there."""

from playwright.sync_api import expect

from tests.browser.lab import START

TRAIN = """
import nbgpu
import numpy as np

points = np.random.default_rng(0).normal(size=(3000, 2))
labels = np.sin(2 * points[:, 0]) > points[:, 1]

def train(lr):
    '''Fit a small network by gradient descent, and log how it does on the points that it has not seen.'''
    rng = np.random.default_rng(0)
    x, y = np.c_[points, np.ones(len(points))], labels
    hidden, out = rng.normal(size=(3, 32)), np.zeros(32)
    for epoch in range(60):
        for rows in rng.integers(2000, size=(40, 32)):
            h = np.tanh(x[rows] @ hidden)
            error = (1 / (1 + np.exp(-h @ out)) - y[rows]) / len(rows)
            hidden -= lr * x[rows].T @ (np.outer(error, out) * (1 - h**2))
            out -= lr * h.T @ error
        score = np.tanh(x[2000:] @ hidden) @ out
        loss = np.mean(np.logaddexp(0, score) - y[2000:] * score)
        nbgpu.log(loss=loss, accuracy=np.mean((score > 0) == y[2000:]))
        if lr == 0.001 and epoch == 30:
            wait_for("sweep")
        time.sleep(0.005)
    return {"loss": loss}
"""

SWEEP = "%%gpu_map lr in [0.3, 0.1, 0.03, 0.01, 0.003, 0.001]\ntrain(lr)"


def expect_sweep(output):
    expect(output.locator("table", has_text="accuracy")).to_have_count(1)
    expect(output.locator("th", has_text="lr")).to_have_count(1)
    expect(output).to_contain_text("lr=0.001")
    charts = output.locator("img, svg").filter(visible=True)
    assert sum(width > 200 for width in charts.evaluate_all("all => all.map(each => each.clientWidth)")) == 2


def test_a_sweep_shows_its_table_and_curves_live_at_the_end_and_after_a_reload(lab, release):
    lab.new("sweep.ipynb", START + TRAIN, SWEEP)
    lab.run(0)
    output = lab.start(1)
    expect(output).to_contain_text("5 of 6 items")
    expect(output.locator("tr", has_text="running")).to_contain_text("0.001")
    expect_sweep(output)
    lab.photograph_cell(1, "sweep-running")

    release("sweep")
    expect(lab.finish(1)).to_contain_text("Done in")
    expect_sweep(output)
    lab.photograph_cell(1, "jupyterlab")

    lab.save("sweep.ipynb")
    lab.reload()
    expect_sweep(output)
    lab.use_theme("Dark")
    lab.photograph_cell(1, "sweep-dark")
    lab.use_theme("Light")
