"""Which of our layouts Megatron-LM runs too (as of megatron-core 0.16.1)."""

from model.layout.stages import Layout


def megatron_refusal(layout: Layout, pp: int) -> str | None:
    """Why Megatron-LM would refuse `str(layout)` on pp ranks, or None if it would not."""
    stages = len(layout.stages)
    with_mtp = [number for number, stage in enumerate(layout.stages) if "m" in stage]
    if stages % pp:
        return f"it needs a number of stages that pp={pp} divides"
    if len(with_mtp) > 1:
        return "it needs all m blocks on one stage"
    if with_mtp and with_mtp[0] < stages - pp:
        return "it needs the m blocks on their rank's last stage"
    if pp == 1 and stages > 1:
        return "it interleaves stages only on two or more ranks"
    return None
