"""The sections of `--help` that several commands share. Each maps a title to the names of its flags."""

TABLE_FORMAT = {"Table format": "encoding delimiter quoted sheet"}
DECISIONS = {
    "Decisions": "cost_false_negative cost_false_positive costs cost_referral max_error min_precision "
    "min_recall maximize certainty"
}
TRAINING = {
    "Data": "dataset data_dir mirror test_data train_size val_size eval_size image_size augment stream",
    "Columns of a table": "text_column label_column positive_label group_column weight_column "
    "segment_columns ignore_columns categorical_columns",
    **TABLE_FORMAT,
    "Model": "model width pretrained freeze precision members flip_tta",
    "Regularisation": "strength adapt_rate adapt_start class_signal top_r threshold",
    "Optimisation": "batch_size optimizer learning_rate schedule warmup_epochs weight_decay clip_norm "
    "average seed",
    **DECISIONS,
    "Evaluation": "num_bins unfamiliar_rate learned_epochs shift test_sets ood",
    "Output and speed": "report tensorboard progress checkpoint_minutes compile_cache steps_per_dispatch",
}
