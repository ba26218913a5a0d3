"""The values of `Op.kind` that several passes must recognise: sources, sinks and reshapes."""

PARAMETER = "parameter"
BUFFER = "buffer"  # also a tensor that a module holds as a plain attribute
CONSTANT = "constant"
INPUT = "input"
RECEIVE = "receive"  # an activation from the previous pipeline stage
SOURCES = (PARAMETER, BUFFER, CONSTANT, INPUT, RECEIVE)

LOSS = "loss"
OUTPUT = "output"  # a tensor that a call returns, replicated
SEED = "seed"  # where the gradient of an output enters, from a loss outside the model
RESULTS = (LOSS, OUTPUT, SEED)
WRITE = "write"  # the new contents of a buffer or parameter that forward changed in place
ASSIGN = "assign"  # a tensor that forward assigned to a module
SEND = "send"  # to the next stage
SINKS = (*RESULTS, WRITE, ASSIGN, SEND)

ROWS = "rows"  # slices one micro-batch out of a tensor of the global batch
FOR_MICRO_BATCHES = ":micro."  # begins the names of the ops that micro-batches add
RESHARD = ":reshard_"  # in the name of an identity op that enforces a pinned output's layout
BOUNDARY = "boundary"  # a whole tensor that eager code passes to a planned module
BY_VALUE = "by_value"  # an eager op whose result's shape depends on values, such as `x[mask]`
EMBEDDING = "embedding"
ATTENTION = "scaled_dot_product_attention"
MASKED_ATTENTION = "masked_attention"  # its mask is a formula, and is never built
ATTENTIONS = (ATTENTION, MASKED_ATTENTION)
EXPERTS = "experts"  # a fused mixture-of-experts layer: dispatch, experts and combine
CHUNKED_LOSS = "chunked_cross_entropy"  # an output projection, fused with its loss
LOOP = "loop"  # all passes of a long Python loop
FP8_LINEAR = "fp8_linear"
EXPERT = "expert"  # a mode's word for an expert-parallel mesh axis

# The busiest device's tokens over the mean, under expert parallelism. It is an assumption: the
# capacity factor that Switch Transformers pad to.
EXPERT_IMBALANCE = 1.25

# Ops that give the same elements, in the same order, another shape.
RESHAPES = (
    "view",
    "reshape",
    "_unsafe_view",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "ravel",
)

BATCH_NORMS = ("batch_norm", "native_batch_norm")
TRANSPOSED_CONVOLUTIONS = (
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convolution",
)
FUSSY_KINDS = (  # about strides
    *BATCH_NORMS,
    *TRANSPOSED_CONVOLUTIONS,
    *("instance_norm", "view_as_complex", "_grouped_mm", "max_unpool2d", "max_unpool3d"),
    *("nll_loss_nd", "max_pool3d", "max_pool3d_with_indices"),
)
