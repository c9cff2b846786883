  // What the tensor cores gave for a run, and the scales of this lane's rows in it.
  struct Run {
    Partials partials = {};
    float scales[ROW_TILES][2] = {};

    DEVICE void promote(Accumulators& acc) {
      ptx::wgmma_wait<0>();
      pin_all(partials);
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i)
          acc[tile][i] = fmaf(float(partials[tile][i]), scales[tile][i / 2 % 2], acc[tile][i]);
    }
  };

  // A run is promoted only once the next one's first batch is decoded. Meanwhile another warpgroup has the tensor cores.
  DEVICE void run(Accumulators& acc, const Walk& walk, Tile corner) {
    constexpr int STAGE_FIELDS = 2 * STAGE_ATOMS;
    const Weights w = weights_of(walk.p, corner.expert);
    Operands a[2];
    Run last;
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      Words words;
      Group groups[ROW_TILES][2] = {};
      ptx::wait(s.weight_ring().full[weights.stage], weights.phase);
#pragma unroll
      for (int field = 0; field < STEP_BLOCKS * FIELDS; field += BATCH_FIELDS) {
        Operands& batch = a[field / BATCH_FIELDS % 2];
        if (field % FIELDS == 0) load_block(words, field / FIELDS);
        decode_batch(batch, words, groups, field);
        pin_all(batch);
        if (field % STAGE_FIELDS == 0) tokens.await();
        if (field % RUN_FIELDS == 0) {
          last.promote(acc);
          pin_all(acc);
#pragma unroll
          for (int i = 0; i < 2 * ROW_TILES; ++i)
            last.scales[i / 2][i % 2] = group_scale(w, groups[i / 2][i % 2], group_at(step * STEP_BLOCKS, field * FIELD_K));
        }
        multiply_batch(last.partials, batch, field);
        if (field + BATCH_FIELDS == STEP_BLOCKS * FIELDS) ptx::arrive(s.weight_ring().empty[weights.stage]);
        if (field % STAGE_FIELDS == 0) tokens.release_last();
        if (field % RUN_FIELDS != 0) ptx::wgmma_wait<1>();  // the run's first batch is done: its registers are free
        if ((field + BATCH_FIELDS) % STAGE_FIELDS == 0) tokens.next();
      }
      weights.advance();
    }
    last.promote(acc);
    tokens.release_last();
  }
