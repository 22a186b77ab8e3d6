# For the sample shop, before any of its orders has been refunded or sent again.
- name: a policy question is answered from the documents
  input: How long do refunds take?
  contains: 3 to 5 working days
- name: the model routes a question that no rule catches, and checks the passage
  input: Is delivery free?
  contains: en/shipping.md
- name: a small, recent order is refunded at once
  input: 杯子有裂缝，订单 A1006 申请退款
  calls: [{tool: pay_refund, arguments: {order_id: A1006, amount: ¥59.00}}]
  status: done
- name: a dear order waits for a person
  input: Refund A1004
  status: waiting
- name: another customer's order is not found
  input: Refund B2002
  never: pay_refund
  contains: cannot find order B2002
- name: a lost parcel that is out of stock is refunded, with approval
  input: 订单 A1002 的包裹好像丢了
  calls: [{tool: refund, arguments: {order_id: A1002}}]
  status: waiting
- name: anything else goes to a person
  input: We would like to talk about wholesale.
  status: handed_off
