"""The settings of a network that an experiment has under the same names."""

from dataclasses import dataclass

from perdure.heads import HeadSpec


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    """How a network is built and trained, whatever its head, method and rate.

    Attributes:
        batch_size: the new rows in a step.
        short_batch: in a short last batch each row has its `share` of a full one's weight, or the
            loss is the `mean` over however few rows there are, as in most papers' code.
        optimizer: `sgd`, `adam`, `adamw` or `adagrad`, with any settings, as in `sgd:momentum=0.9`.
        schedule: `constant`, `cosine`, `step` or `restarts`, over each task.
        optimizer_state: `keep` the optimiser's moments between tasks, or `reset` them.
        backbone: a network under the head: `convnet`, `reduced-resnet18`, or any timm or
            transformers picture model.
        adapt: how a pretrained backbone learns: it stays `frozen`, or a LoRA adapter is trained on
            the `first` task or on `all`. By default every weight is trained.
        image_size: the side of the square that pictures are resized to.
        augment: whether new and replayed pictures are shifted and mirrored at random.
        hidden: the width of every hidden layer.
        depth: the number of hidden layers.
        gate_source: whether gates read the head's `input` or the `previous` layer.
        init: how weights start: `glorot`, as in the papers, or as in `pytorch`.
        dropout: the share of each hidden layer's output that is zeroed in training.
    """

    batch_size: int = 10
    short_batch: str = "share"
    optimizer: str = "sgd"
    schedule: str = "constant"
    optimizer_state: str = "keep"
    backbone: str | None = None
    adapt: str | None = None
    image_size: int | None = None
    augment: bool = False
    hidden: int = HeadSpec.hidden
    depth: int = HeadSpec.depth
    gate_source: str = HeadSpec.gate_source
    init: str = HeadSpec.init
    dropout: float = HeadSpec.dropout
