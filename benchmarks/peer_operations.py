"""A pickled scikit-learn tree applied to the table `train`. Also runs as a whole process."""

import pickle
import sys
from pathlib import Path

from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score
from sklearn.tree import export_text

from benchmarks.contenders import read_matrix


def create_peer_operations(path, pickled):
    def load():
        return pickle.loads(Path(pickled).read_bytes())

    def evaluate():
        features, labels, _ = read_matrix(path, "train", {})
        shares = model.predict_proba(features)
        confusion_matrix(labels, shares.argmax(axis=1))
        return log_loss(labels, shares), roc_auc_score(labels, shares[:, 1])

    model = load()
    return {
        "predict": lambda: model.predict(read_matrix(path, "train", {})[0]),
        "evaluate": evaluate,
        "rules": lambda: export_text(model),
        "load": load,
    }


if __name__ == "__main__":
    path, pickled, operation = sys.argv[1:]
    create_peer_operations(path, pickled)[operation]()
