#include "link/cargo.h"

#include <string.h>

dn_cargo *dn_cargo_create(const dn_cargo_label *label) {
    bool fits = label->size <= DN_MAX_INLINE_BODY;
    dn_cargo *cargo = dn_alloc(1, sizeof *cargo + (fits ? label->size : 0));
    cargo->references = 1;
    cargo->label = *label;
    cargo->body = fits ? cargo->room : NULL;
    return cargo;
}

void dn_cargo_drop(dn_cargo *cargo) {
    if (!cargo || --cargo->references)
        return;
    if (cargo->bulk)
        cargo->bulk->holds--;
    if (cargo->view)
        cargo->release_view(cargo->context, cargo->view);
    free(cargo->heap);
    free(cargo);
}

dn_parcel *dn_parcel_create(dn_cargo *cargo, const dn_waybill *bill, const void *stops) {
    size_t size = bill->stop_count * sizeof(dn_stop);
    dn_parcel *parcel = dn_alloc(1, sizeof *parcel + size);
    parcel->references = 1;
    parcel->cargo = cargo;
    cargo->references++;
    parcel->bill = *bill;
    dn_list_init(&parcel->entry);
    dn_list_init(&parcel->detour);
    memcpy(parcel->stops, stops, size);
    return parcel;
}

void dn_parcel_drop(dn_parcel *parcel) {
    if (--parcel->references)
        return;
    dn_cargo_drop(parcel->cargo);
    free(parcel);
}

void dn_shipment_add(dn_shipment *shipment, dn_parcel *parcel) {
    shipment->parcels = (dn_parcel **)dn_grow((void *)shipment->parcels, &shipment->capacity,
                                              shipment->count + 1, sizeof(dn_parcel *));
    shipment->parcels[shipment->count++] = parcel;
    parcel->references++;
}

void dn_shipment_drop(dn_shipment *shipment) {
    for (size_t i = 0; i < shipment->count; i++)
        dn_parcel_drop(shipment->parcels[i]);
    free((void *)shipment->parcels);
    *shipment = (dn_shipment){0};
}
