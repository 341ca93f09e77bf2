"""`nbgpu.optimize`: an Optuna search whose trials run in the workers. These files import Optuna."""
