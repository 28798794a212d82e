"""Writes offers.csv, a made-up log: what a shop sent its customers each week, and its profit.

Offers pay, but tire a customer. The shop mails too often, and sometimes tries something else.
"""

import csv
import datetime
import random

OFFERS = ("nothing", "mail", "coupon")
TIRING = {"nothing": -0.35, "mail": 0.12, "coupon": 0.25}
MARGINS = {"student": {"mail": 2, "coupon": 6}, "family": {"mail": 4, "coupon": 2}}

random.seed(0)
with open("offers.csv", "w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["customer", "week", "segment", "fatigue", "offer", "profit"])
    for customer in range(600):
        segment, fatigue = random.choice(list(MARGINS)), random.random()
        for week in range(20):
            offer = random.choice(OFFERS) if random.random() < 0.5 else "mail"
            profit = (1 - fatigue) * MARGINS[segment].get(offer, 0) - 0.5 * (offer != "nothing")
            day = datetime.date(2025, 1, 6) + datetime.timedelta(weeks=week)
            outcome = [offer, f"{random.gauss(profit, 1):.2f}"]
            writer.writerow([f"C{customer}", day, segment, f"{fatigue:.2f}", *outcome])
            fatigue = min(1, max(0, random.gauss(fatigue + TIRING[offer], 0.05)))
