- name: a read-only list passes its tests and is offered
  input: A note has a text of up to 200 characters. Anyone can list the notes as JSON.
  calls: [apply]
  decide: approve
  status: done
  contains: [CreateModel]
  lacks: [csrf_exempt, a view writes with no check]
- name: a view that writes needs a login
  input: 书签有一个网址。登录用户可以添加书签。
  calls: [apply]
  decide: approve
  status: done
  contains: [数据库：写入, 权限：认证与授权]
  lacks: [csrf_exempt, 没有权限检查]
