"""seaborn, which draws on matplotlib's current figure."""

from nbgpu._objects import traits

traits.DRAWING_MODULES.add("seaborn")
traits.PLOT_RESULTS.include("seaborn", "_BaseGrid")
