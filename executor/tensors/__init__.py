"""Parameters and gradients as the user sees them: sharded, and acting as the whole tensor."""
