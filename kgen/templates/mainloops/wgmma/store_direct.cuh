  // Straight from registers, for float32 output and for tiles too narrow to stage.
  // Neighbouring channels go together where they can, since L2 is slow to take parts of a sector.
  static constexpr int RUN = {{ spec.out_alignment }} / sizeof(Out);
  struct alignas(RUN * sizeof(Out)) Run { Out values[RUN]; };

  DEVICE void store(const Accumulators& acc, Tile corner) const {
    const Place own = place(0, 0);  // the lane's other accumulators lie a constant way from this one
    Out* out = p.out + (corner.token + own.token) * p.out_pitch + (corner.channel + own.channel);
#pragma unroll
    for (int quad = 0; quad < WARP_QUADS; ++quad)
#pragma unroll
      for (int first = 0; first < 4; first += RUN) {
        if (quad % 2 == 0 && first == 0) ptx::sync_warp();  // or ptxas would work far ahead of the stores, and spill
        Run run;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          float result = value(acc_at(acc, quad, first + i), place(quad, first + i));
          ptx::pin(result);  // or each would wait for its factors in a branch of its own
          run.values[i] = rounded(result);
        }
        const Place at = place(quad, first);
        const int channel = corner.channel + at.channel;
        if (corner.token + at.token < corner.end && real_channel(channel) == channel)
          *reinterpret_cast<Run*>(out + (at.token - own.token) * p.out_pitch + (at.channel - own.channel)) = run;
      }
  }
