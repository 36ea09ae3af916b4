#include "quorum/ledger.h"

#include <string.h>

#include "base/memory.h"

#define POSITION_FORMAT 1
/* Bounds what a few bytes of ranges can make us allocate. */
#define MAX_DECODED_BATCHES (1u << 24)

void dn_batches_free(dn_batches *batches) {
    free(batches->numbers);
    *batches = (dn_batches){0};
}

void dn_batches_add(dn_batches *batches, uint64_t number) {
    if (batches->count == batches->capacity)
        batches->numbers =
            dn_grow(batches->numbers, &batches->capacity, batches->count + 1, sizeof number);
    batches->numbers[batches->count++] = number;
}

void dn_batches_add_all(dn_batches *batches, const dn_batches *more) {
    for (size_t i = 0; i < more->count; i++)
        dn_batches_add(batches, more->numbers[i]);
}

static void cut(dn_batches *batches, size_t start, size_t count) {
    batches->count -= count;
    if (count && batches->count > start)
        memmove(batches->numbers + start, batches->numbers + start + count,
                (batches->count - start) * sizeof *batches->numbers);
}

void dn_batches_move(dn_batches *from, size_t count, dn_batches *to) {
    for (size_t i = 0; i < count; i++)
        dn_batches_add(to, from->numbers[i]);
    cut(from, 0, count);
}

static size_t find(const dn_batches *batches, uint64_t number) {
    size_t i = 0;
    while (i < batches->count && batches->numbers[i] != number)
        i++;
    return i;
}

bool dn_batches_has(const dn_batches *batches, uint64_t number) {
    return find(batches, number) < batches->count;
}

bool dn_batches_remove(dn_batches *batches, uint64_t number) {
    size_t i = find(batches, number);
    if (i == batches->count)
        return false;
    cut(batches, i, 1);
    return true;
}

static int compare_numbers(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void dn_batches_sort(dn_batches *batches) {
    if (batches->count > 1)
        qsort(batches->numbers, batches->count, sizeof *batches->numbers, compare_numbers);
}

/* Runs of consecutive numbers, each a length and a start, ended by a length of zero. */
static void write_runs(dn_codec *codec, dn_batches *batches) {
    for (size_t i = 0; i < batches->count;) {
        uint64_t start = batches->numbers[i], length = 1;
        while (i + length < batches->count && batches->numbers[i + length] == start + length)
            length++;
        dn_code_u64(codec, &length);
        dn_code_u64(codec, &start);
        i += length;
    }
    dn_code_u64(codec, &(uint64_t){0});
}

static void read_runs(dn_codec *codec, dn_batches *batches) {
    batches->count = 0;
    for (;;) {
        uint64_t start = 0, length = 0;
        dn_code_u64(codec, &length);
        if (!length || !dn_codec_require(codec, length <= MAX_DECODED_BATCHES - batches->count))
            return;
        dn_code_u64(codec, &start);
        for (uint64_t i = 0; i < length; i++)
            dn_batches_add(batches, start + i);
    }
}

void dn_code_batches(dn_codec *codec, dn_batches *batches) {
    if (codec->out)
        write_runs(codec, batches);
    else
        read_runs(codec, batches);
}

void dn_ledger_lease(dn_ledger *ledger, dn_batches *lease, size_t count) {
    if (lease->count >= count)
        return;
    dn_batches_move(&ledger->queue, DN_MIN(count - lease->count, ledger->queue.count), lease);
    while (lease->count < count)
        dn_batches_add(lease, ledger->next++);
}

void dn_ledger_take_back(dn_ledger *ledger, dn_batches *lease) {
    dn_batches_move(lease, lease->count, &ledger->queue);
    dn_batches_sort(&ledger->queue);
}

static void code_position(dn_codec *codec, dn_position *position) {
    uint32_t format = POSITION_FORMAT;
    dn_code_u32(codec, &format);
    if (!dn_codec_require(codec, format == POSITION_FORMAT))
        return;
    dn_code_u64(codec, &position->commits);
    dn_code_u64(codec, &position->step);
    dn_code_u64(codec, &position->ledger.next);
    dn_code_batches(codec, &position->ledger.queue);
}

void dn_position_write(dn_position *position, dn_buffer *out) {
    dn_codec codec = dn_encoder(out);
    out->size = 0;
    code_position(&codec, position);
}

bool dn_position_read(dn_position *position, const void *data, size_t size) {
    dn_codec codec = dn_decoder(data, size);
    *position = (dn_position){0};
    code_position(&codec, position);
    dn_batches *queue = &position->ledger.queue;
    for (size_t i = 0; i < queue->count; i++) {
        uint64_t above = i + 1 < queue->count ? queue->numbers[i + 1] : position->ledger.next;
        dn_codec_require(&codec, queue->numbers[i] < above);
    }
    if (!dn_codec_done(&codec))
        dn_batches_free(queue);
    return dn_codec_done(&codec);
}
