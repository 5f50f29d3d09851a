"""What tensor parallelism has split, as a table, or why it cannot."""

from torch import nn

from lightning_app.errors import UserError
from lightning_app.parallel.tensor.splitting import TensorParallel


def describe_split(split: TensorParallel, module: nn.Module) -> str:
    rows = [(f"Split over {split.axis.size} ranks", "How", "")]
    rows += [(name, "by vocabulary", "") for name in split.vocabulary]
    for first, names in split.kinds.items():
        finding, layers = split.findings.get(first), split.layers[first]
        rows.append(((first or "The module") + f" and {len(names) - 1} like it" * (len(names) > 1), "", ""))
        for name, layer in module.get_submodule(first).named_modules():
            if name in layers:
                unexamined = "its output is gathered, since no one call had the whole block" * (
                    layers[name].role == "columns"
                )
                remark = finding.remarks.get(name, "") if finding else unexamined
                rows.append((f"  {name}", f"by {layers[name].role}" if layers[name].role else "whole", remark))
            elif (
                any(weight.ndim > 1 for weight in layer.parameters(recurse=False))
                and f"{first}.{name}" not in split.vocabulary
            ):
                rows.append((f"  {name or 'its own weights'}", "whole", "it is no plain linear layer"))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:<{width}}  {how:<13}  {remark}".rstrip() for name, how, remark in rows)


def require_split(split: TensorParallel, module: nn.Module) -> None:
    degree = split.axis.size
    for first, finding in split.findings.items():
        if heads := finding.heads:
            choices = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
            raise UserError(
                f"tensor_parallel={degree} does not divide the {heads} attention heads of {first or 'the module'}. "
                f"Choose from: {choices}, and make the number of devices a multiple of it."
            )
    if not split.dimensions():
        table = f"\n{describe_split(split, module)}" * bool(split.findings)
        raise UserError(
            f"tensor_parallel={degree} finds nothing to split in this model. It needs an embedding, or a block in "
            f"which one linear layer feeds another. Leave the option out, and use fsdp or pipeline.{table}"
        )
