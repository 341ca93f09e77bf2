"""tensorboardX's writers."""

from nbgpu._objects import traits

traits.WRITERS.include("tensorboardX", "SummaryWriter")
