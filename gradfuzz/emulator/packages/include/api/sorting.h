// Sorting, from the highest score down. It works on records of 8 bytes: a score and an index.
#pragma once

#include "tensors.h"

namespace gradfuzz {

constexpr uint32_t RECORDS_PER_REPEAT = 32;

template <class T> struct Record {
    T score;
    uint32_t index;
};

// Sorts each run of `run_length` elements. Equal scores keep their order.
template <class T> void sort_runs(Local dst, Local scores, Local indices, uint64_t count, uint64_t run_length) {
    check_aligned(dst);
    check_aligned(scores);
    check_aligned(indices);
    for (uint64_t n = 0; n < count; n++) {
        Record<T> record{read_element<T>(scores, n), read_element<uint32_t>(indices, n)};
        Record<T> *records = (Record<T> *)write_local(dst + n * sizeof record, sizeof record) - n;
        uint64_t place = n;
        for (; place % run_length && records[place - 1].score < record.score; place--) records[place] = records[place - 1];
        records[place] = record;
    }
}

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class T>
void Sort32(const LocalTensor<T> &dst, const LocalTensor<T> &scores, const LocalTensor<uint32_t> &indices, int32_t repeats,
            Site site = Site()) {
    enter(site);
    sort_runs<T>(dst.start, scores.start, indices.start, repeats * RECORDS_PER_REPEAT, RECORDS_PER_REPEAT);
}

template <class T, bool isFullSort>
void Sort(const LocalTensor<T> &dst, const LocalTensor<T> &scores, const LocalTensor<uint32_t> &indices,
          const LocalTensor<T> &scratch, int32_t repeats, Site site = Site()) {
    enter(site);
    uint64_t count = repeats * RECORDS_PER_REPEAT;
    sort_runs<T>(dst.start, scores.start, indices.start, count, isFullSort ? count : RECORDS_PER_REPEAT);
}

// A 910B sorts plain scores, so there is nothing to prepare.
template <class T> void Concat(LocalTensor<T> &prepared, const LocalTensor<T> &scores, const LocalTensor<T> &scratch, int32_t) {
    prepared = scores;
}

template <class T>
void Extract(const LocalTensor<T> &scores, const LocalTensor<uint32_t> &indices, const LocalTensor<T> &sorted,
             int32_t repeats, Site site = Site()) {
    enter(site);
    for (uint64_t n = 0; n < repeats * RECORDS_PER_REPEAT; n++) {
        Record<T> record = read_element<Record<T>>(sorted.start, n);
        write_element<T>(scores.start, n, record.score);
        write_element<uint32_t>(indices.start, n, record.index);
    }
}

}  // namespace gradfuzz::api
