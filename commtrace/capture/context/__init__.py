"""Where a call comes from: its stack, module and mesh."""
