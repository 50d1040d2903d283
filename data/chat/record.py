"""What preparing a source of conversations has found. It is stored beside the tokens."""

from dataclasses import dataclass, field

from conf.messages import counted, shown

REMARKS = {
    "control_text": "with the text of a control token, which becomes that token",
    "dropped_reasoning": "in which the template leaves out the reasoning of earlier replies",
    "empty_reply": "with an empty reply, which teaches the model to say nothing",
}


@dataclass
class ChatRecord:
    template: str | None  # its file, if it is not the tokenizer's
    template_fingerprint: str
    trained_tokens: int = 0
    remarks: dict[str, int] = field(default_factory=dict)  # how many conversations have each
    first_places: dict[str, str] = field(default_factory=dict)  # and where the first of them is

    def notices(self) -> list[str]:
        return [
            f"{counted(count, 'conversation')} {REMARKS[key]}; "
            f"the first is at {shown(self.first_places[key])}"
            for key, count in self.remarks.items()
        ]
