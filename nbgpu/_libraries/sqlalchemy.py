"""SQLAlchemy's connections and results, which only their own thread may use."""

from nbgpu._objects import traits

traits.THREAD_BOUND_PACKAGES.add("sqlalchemy")
