"""`plan --for`: plans that torchtitan or Megatron-LM can run, and their arguments."""
