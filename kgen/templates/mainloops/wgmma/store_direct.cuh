  // Straight from registers, for float32 output and for tiles too narrow to stage.
  // Neighbouring channels go together where they can, since L2 is slow to take parts of a sector.
  static constexpr int RUN = {{ spec.out_alignment }} / sizeof(Out);
  struct alignas(RUN * sizeof(Out)) Run { Out values[RUN]; };

  DEVICE float output(const Accumulators& acc, int i) const {
    float parts[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) parts[part] = biased(acc_at(acc, index_of(i, part)), place(index_of(i, part)));
    return epilogue(parts);
  }

  DEVICE void store(const Accumulators& acc, Tile corner) const {
    const Place own = place(0);  // the lane's other outputs lie a constant way from this one
    Out* out = p.out + (corner.token + own.token) * p.out_pitch + (corner.channel + own.channel);
#pragma unroll
    for (int first = 0; first < ROW_TILES * TILE_OUTPUTS; first += RUN) {
      if (first % (8 / PARTS) == 0) ptx::sync_warp();  // or ptxas would work far ahead of the stores, and spill
      Run run;
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        float result = output(acc, first + i);
        ptx::pin(result);  // or each would wait for its factors in a branch of its own
        run.values[i] = rounded(result);
      }
      const Place at = place(index_of(first));
      const int channel = corner.channel + at.channel;
      if (corner.token + at.token < corner.end && real_channel(channel) == channel)
        *reinterpret_cast<Run*>(out + (at.token - own.token) * p.out_pitch + (at.channel - own.channel)) = run;
    }
  }
