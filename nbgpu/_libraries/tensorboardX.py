"""tensorboardX's writers."""

from nbgpu._libraries.tensorboard import give_own_default_folder
from nbgpu._objects import traits

traits.WRITERS.include("tensorboardX", "SummaryWriter")
give_own_default_folder("tensorboardX.writer")
