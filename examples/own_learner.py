"""From this folder: apl compare --agents entropy,random --learner own_learner:ClassMeans"""

from torch.nn.functional import normalize

import apl_gym


class ClassMeans(apl_gym.Learner):
    """Classifies an image by the nearest class mean. A class's name counts as one more image of it."""

    def fit(self, ids, targets, weights):  # pool ids (m,), class probabilities (m, K), weights (m,)
        sums = (targets.T * weights) @ self.pool.features(ids)
        self.means = normalize(sums + self.pool.classes.text)

    def logits(self, features):  # unit embeddings (n, D)
        return 30 * features @ self.means.T

    def head(self):  # optional: it lets apl_gym.Classifier export the learner
        return apl_gym.TextHead(weights=30 * self.means)


if __name__ == "__main__":
    apl_gym.check_learner(ClassMeans)
    print("ClassMeans passes the checks.")
