def focal(tokens):
    return -((1 - tokens.logprob.exp()) ** 2) * tokens.logprob


class Watch:
    def after_step(self, loop, result):
        loop.log(twice=2 * result.loss)
