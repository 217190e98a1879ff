from pathlib import Path

import lightning as L

from lit_seq import SequenceDataModule
from lit_seq.callbacks import PredictionWriter


class Shout(L.LightningModule):
    def predict_step(self, batch, batch_idx):
        return [text.upper() for text in self.trainer.datamodule.decode(batch["text"]["input_ids"])]


Path("in.txt").write_text("a longer line comes first\n\nthen this\n")
data = SequenceDataModule("in.txt", predict="in.txt")
trainer = L.Trainer(callbacks=[PredictionWriter("out.txt")], logger=False, enable_progress_bar=False)
trainer.predict(Shout(), datamodule=data, return_predictions=False)
assert Path("out.txt").read_text() == "A LONGER LINE COMES FIRST\n\nTHEN THIS\n"
