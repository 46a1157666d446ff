"""What torch's names mean, for the code that does not import it."""

# The edges that DDP, torch.compile and activation checkpointing put before a module.
PARALLEL, COMPILED, CHECKPOINTED = "module", "_orig_mod", "_checkpoint_wrapped_module"
WRAPPERS = (PARALLEL, COMPILED, CHECKPOINTED)
# Our edge for what a module's `state_dict` has besides its own dense tensors.
EXTRAS = "own_variables"
# Under a layout, where the keys stand that it has no use for.
UNPAIRED = "(torch)"
