"""An optimizer: Lion, which steps by the sign of its momentum and keeps half of AdamW's state.

pipeloom train 'plugins=[examples/lion.py]' optim.kind=lion optim.lr=3e-4 'optim.betas=[0.9,0.99]'
"""

from pipeloom.extend import Optimizer, Plugin


class Lion(Optimizer):
    def state(self, role):
        return ("momentum",)

    def update(self, group, update, config):
        fast, slow = config.betas
        each = zip(group.weights, group.grads, group.state["momentum"], strict=True)
        for weight, grad, momentum in each:
            grad /= update.grad_scale
            weight *= 1 - update.lr * group.weight_decay
            weight.sub_(momentum.lerp(grad, 1 - fast).sign_(), alpha=update.lr)
            momentum.lerp_(grad, 1 - slow)


plugin = Plugin(optimizers={"lion": Lion()})
